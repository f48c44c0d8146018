"""What the gate allows. docs/internals/gate.md gives what sound exports measure."""

# Errors are relative: the size of the difference over the size of the reference.
EXACT_TOLERANCE = 1e-3  # at the worst position, in float32 arithmetic
KERNEL_TOLERANCE = 0.2  # over all positions, with kernels that round activations to 8 or 16 bits
WORST_KERNEL_TOLERANCE = 0.6  # the same, at the worst position
WORST_MIXTURE_TOLERANCE = 0.9  # where that rounding can also make a router choose another expert

# Those limits grow to these multiples of what the same rounding costs the model in torch, as noise.py measures it.
FLOAT_NOISE_MULTIPLE, KERNEL_NOISE_MULTIPLE = 8, 2
WIDEST_EXACT_TOLERANCE, WIDEST_KERNEL_TOLERANCE = 0.1, 0.8  # or a fault could pass for noise

TOWER_AIM = 0.06  # over a built-in picture's rows, in torch; it leaves room for real pictures and kernels
MTP_TOLERANCE = 0.05  # of an MTP head's hidden state at the median position, in exact arithmetic on its 8-bit weights
ADAPTER_TOLERANCE = 0.01  # of an adapter's change to a matrix, from factors in bfloat16

# A matrix's root-mean-square error, in steps of the finest even grid that spans each block.
NEAREST_STEPS = 0.6
CALIBRATED_STEPS = 2.0  # calibration moves weights on purpose, to make up for earlier errors

# The share of the passage's tokens that are among a model's first guesses.
LEAST_PREDICTED = 0.3
USUAL_PREDICTED = 0.5  # below this, a warning
TRAINED_PAIRS = 0.5  # the share of related words that a trained table pairs up; by chance it is 1 in 32

DEFAULT_MAX_KL = 1.0  # nats
LEAST_COSINE = 0.8  # between an embedder's outputs and the original's
HALF_CACHE_KL = 0.01  # if a 16-bit cache costs more, the file's default cache is fp32
