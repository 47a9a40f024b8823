"""The `tpuctl` program."""

import gc


def run() -> None:
    # Most of a command's time goes into imports, which make many objects and no garbage.
    gc.set_threshold(200_000)
    from tpuctl.commands.main import main

    try:
        main(prog_name="tpuctl")
    finally:
        gc.freeze()  # Nor is there a point in collecting on the way out.


if __name__ == "__main__":
    run()
