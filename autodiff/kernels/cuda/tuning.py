"""The numbers that shape GPU launches."""

THREADS = 256
# A reduction splits its terms among blocks until there are so many blocks, or a thread has so few loads left.
REDUCTION_BLOCKS = 528
LEAST_LOADS = 8
# Elements for each thread of a kernel that serves many arrays at once.
ROW_ELEMENTS = 4
# A recurrent step of up to so many multiplications does them in its own kernel, and a larger one calls cuBLAS.
FUSED_STEP_PRODUCTS = 1 << 25
RECURRENT_THREADS = 128
BLAS_WORKSPACE_BYTES = 32 << 20
# The driver takes a copy of up to this size at once, without waiting for the GPU.
IMMEDIATE_BYTES = 1 << 16
KEPT_CONSTANTS = 1024
PLANS_PER_KERNEL = 1024
TABLED_PLACES = 1 << 16
