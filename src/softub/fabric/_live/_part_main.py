"""A part's process. Its parent's order is the plan, which it answers once clients may come."""

from softub.fabric._live._protocol import start_ubfm

if __name__ == "__main__":
    # First of all, so that the two processes import side by side.
    with start_ubfm() as ubfm:
        from softub.fabric._live import _lifetime

        _lifetime.run(ubfm)
