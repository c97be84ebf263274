"""Triton kernels without a GPU: compiled for a card, and then run one program at a time.

`session` takes over every launch. `compiling` builds it for the card, `programs` runs its grid
under Triton's interpreter, `numerics` and `libdevice` mend that interpreter's arithmetic, and
`memory` holds each access against its tensor. `rehearsal` does all that for a call that is too
large to hold. Only `session`, `rehearsal` and `faults` work without Triton.
"""
