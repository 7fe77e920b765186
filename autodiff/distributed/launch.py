"""The older form of `run`, which also gives the script the argument --local-rank, unless --use-env is given."""

from autodiff.distributed.run import main

if __name__ == "__main__":
    main(may_pass_rank=True)
