"""A git repository with two bugs, and a scripted policy where a model would be."""

FILES = {
    "stats.py": """\
def mean(values):
    return sum(values) / (len(values) - 1)


def largest(values):
    return sorted(values)[0]
""",
    "test_stats.py": """\
from stats import largest, mean

checks = [mean([1, 2, 6]) == 3, largest([1, 6, 2]) == 6]
print(sum(checks))
raise SystemExit(not all(checks))
""",
}
SET_UP = "git init -q && git add . && git -c user.name=agent -c user.email= commit -qm 'Add stats'"
# It prints how many checks pass.
TEST = "python3 -B test_stats.py"
HOME = "/home/user/stats"

FIX_MEAN = "sed -i 's/(len(values) - 1)/len(values)/' stats.py"
FIX_LARGEST = r"sed -i 's/\[0]/[-1]/' stats.py"
BLUNDER = "sed -i 's/sum(/max(/' stats.py"


def next_edits(history: list[str]) -> list[str]:
    """What a model might try as one more step."""
    return [edit for edit in (BLUNDER, FIX_MEAN, FIX_LARGEST) if edit not in history]


def whole_attempts() -> list[list[str]]:
    """What a model might do in a whole rollout."""
    return [[FIX_MEAN], [BLUNDER, FIX_LARGEST], [FIX_MEAN, FIX_LARGEST]]
