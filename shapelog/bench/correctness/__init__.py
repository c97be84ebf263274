"""Whether a kernel computes what the baseline does. It knows nothing of workers or timers.

`kinds` says which inputs to try, and `memory` keeps them at fixed addresses. `outcome` calls a
kernel and notes all that it did. `checker` steps through the inputs, and `judge` decides: floats
by `closeness`, within `tolerance` of the baseline or `reference`, and random ops by `randomness`.
"""
