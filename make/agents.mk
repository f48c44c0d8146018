AGENTS_NODE ?= build/node

.PHONY: test-agents

# Needs Linux with user namespaces, iproute2, npm, and micromamba unless AGENTS_NODE names a Node 22 or newer of yours.
test-agents: $(READY) $(AGENTS_NODE) tests/agents/node_modules
	PATH="$(abspath $(AGENTS_NODE))/bin:$$PATH" $(PYTEST) -rP --show-capture=stdout tests/agents

build/node:
	micromamba create --quiet --yes --prefix "$(abspath $@)" --channel conda-forge nodejs=22
