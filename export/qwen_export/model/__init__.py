"""The torch definition, and the forms that its weights and operators take."""
