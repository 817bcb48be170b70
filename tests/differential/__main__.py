"""The long form of the differential test.

python -m tests.differential --minutes 60       # on fresh seeds
python -m tests.differential --seeds 17 --case 3  # one case again, with its traceback
"""

import argparse
import collections
import itertools
import time

from tests.differential import routes
from tests.differential.settings import CALLS, draw_setting, run_cases


def count_cases(setting):
    """Cases share a compiled program, except where the rows are constants in it."""
    if setting.route.how == "traced weights":
        return 2 if setting.call == "fit" else 4
    return 12 if setting.call == "fit" else 30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", help="by default, counted from the time")
    parser.add_argument("--case", type=int)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=CALLS)
    options = parser.parse_args()

    end, total = time.monotonic() + 60 * options.minutes, collections.Counter()
    for seed in options.seeds or itertools.count(1000 * int(time.time() % 10**6)):
        setting = draw_setting(seed)
        if setting.call not in options.calls:
            continue
        cases = range(count_cases(setting)) if options.case is None else [options.case]
        outcomes, errors = run_cases(setting, seed, cases)
        total += outcomes
        print(f"seed {seed}: {setting}: {dict(outcomes)}", flush=True)
        if options.case in errors:
            raise errors[options.case]
        for case, error in errors.items():
            reason = str(error).partition("\n")[0][:160]
            print(f"  WRONG {seed} case {case}: {type(error).__name__}: {reason}", flush=True)
        routes.forget_programs()
        if time.monotonic() > end:
            break
    print(f"{total.total()} cases: {dict(total)}")
    return 1 if total["wrong"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
