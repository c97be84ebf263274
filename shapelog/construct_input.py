def construct_input() -> None:
    raise NotImplementedError
