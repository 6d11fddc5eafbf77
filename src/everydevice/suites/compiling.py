class Compiled:
    pass
