"""Seeded fuzzing of overrides, recipes, site profiles, `$NAME` and `redact`.

For a longer run: `python -m tests.test_fuzzed_settings FIRST_SEED SECONDS`.
"""

import itertools
import pickle
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from monge_dist.cluster.script import BatchJob
from monge_dist.config.errors import MongeError, public_urls, redact
from monge_dist.config.loading import keys_of, load_recipe, parse_recipe, public_values, to_toml
from monge_dist.config.recipe import RECIPE_TYPES
from monge_dist.config.site import Site, load_site
from monge_dist.config.variables import expand, for_shell
from tests.support import ROOT

SECRET = "hunter2"
PIECES = [*"\"'\\$${}[]=.,:/@?#&;`() \t\n-_~*%0159aAé\0\x7f", "://", "::", "$A", "${B}", "true", "1e999", "9" * 30]
VALUES = ["0", "-1", "2", "0.5", "1e30", "9" * 400, "nan", "TRUE", "false", "[]", "[1,2]", '["a"]', "{}", "{a=1}", ""]
VALUES += ["Auto", "gpu:2", "2020-01-01", "10:00", "a:b", "s3://a/b", "~", "~nobody/a", "\udcff", "[" * 2000]
RECIPE_KEYS = sorted({key for recipe in RECIPE_TYPES.values() for key in keys_of(recipe)})
SITE_KEYS = [*keys_of(Site), *(f"sbatch.{name}" for name in ("gres", "gpus", "gpus-per-node", "mem", "export"))]


def text(random, most=8):
    return "".join(random.choices(PIECES, k=random.randint(0, most)))


def word(random, keys):
    key = random.choice(keys)
    key = random.choices([key, key.upper(), key.rpartition(".")[0], key + text(random, 2)], [12, 1, 1, 1])[0]
    return f"{key}={random.choice([random.choice(VALUES), random.choice(['2', '0.5', '8']), text(random)])}"


def edited(random, source, keys, folder):
    """A shipped file with one line changed, added or dropped."""
    lines = random.choice(sorted((ROOT / source).glob("*.toml"))).read_text().splitlines()
    line = lines[place := random.randrange(len(lines))]
    cut = random.randint(0, len(line))
    changed = [f"{line.partition('=')[0]}= {random.choice(VALUES)}", line[:cut] + text(random, 2) + line[cut:], ""]
    lines[place] = random.choice([*changed, line, word(random, keys)])
    (file := folder / "edited.toml").write_bytes("\n".join(lines).encode(errors="surrogateescape"))
    return str(file)


def check_recipe(name, words):
    """It is refused, or it can be saved, read back and sent to a rank."""
    try:
        recipe = load_recipe(name, words)
    except MongeError:
        return "refused"
    assert public_values(parse_recipe(tomllib.loads(to_toml(recipe).encode().decode()))) == public_values(recipe)
    assert pickle.loads(pickle.dumps(recipe)) == recipe
    return "taken"


def overrides(random, _):
    name = random.choice(["annulus", "demo", "population", "gradient_field"])
    keys = list(keys_of(type(load_recipe(name))))
    return check_recipe(name, [word(random, keys) for _ in range(random.choice([1, 1, 2]))])


def recipes(random, folder):
    return check_recipe(edited(random, "launch", RECIPE_KEYS, folder), [])


def site_profiles(random, folder):
    """It is refused or gives a script, and neither shows the secret."""
    name = random.choice(["A", "DB_PASS", "AWS_X", "https_proxy", "environment.A"])
    words = [f"environment.{name}={text(random, 2)}{SECRET}{text(random, 2)}", word(random, SITE_KEYS)]
    try:
        site = load_site(edited(random, "slurm", SITE_KEYS, folder), words[: random.randint(1, 2)])
        site.storage_environment()
        job = BatchJob("train", ["train"], folder, nodes=random.randint(0, 2))
        script, variables = job.script(site), job.environment(site)
    except MongeError as error:
        shown, outcome = str(error), "refused"
    else:
        subprocess.run(["bash", "-n"], input=script.encode(), env=variables, check=True)
        shown, outcome = script, "taken"
    assert SECRET not in shown
    return outcome


def variables(random, _):
    """Bash reads a value as the checks before the queue do."""
    values, expected = {"A": "a $B 'x", "B": ""}, {}
    for value in (text(random).replace("\0", "") for _ in range(50)):
        with suppress(KeyError):
            expected[for_shell(value)] = expand(value, values)
    script = f"printf '%s\\0' {' '.join(expected)}"
    found = subprocess.run(["bash", "--norc", "-c", script], env=values, capture_output=True, check=True).stdout
    assert found.decode().split("\0")[:-1] == list(expected.values())
    return "taken"


def redaction(random, _):
    password = "".join(random.choices("aZ!$%&*+,;=-_.~", k=random.randint(0, 3))) + SECRET
    password += random.choice(["", "/a", "@a", ":a", "#a", "?a", "'a"])
    bare = random.choice(["https://host:80/a", "s3://bucket/a", "zip://a::https://[::1]/b"])
    start, _, end = bare.rpartition("://")
    for url in (f"{start}://me:{password}@{end}", f"{bare}?a=https://b&sig={password}"):
        assert public_urls(url) == bare
        assert SECRET not in redact(f"{text(random)} {url} {text(random)}")
    assert SECRET not in redact(f"{text(random)} a=me:{password}@proxy:3128 {text(random)}")
    plain = text(random, 30).replace("@", "").replace("?", "")
    assert redact(plain) == plain
    return "taken"


PARSERS = [overrides, recipes, site_profiles, variables, redaction]


@pytest.mark.parametrize("parser", PARSERS)
def test_any_input_is_taken_or_refused_with_a_message(parser, tmp_path):
    assert Counter(parser(Random(seed), tmp_path) for seed in range(80))["taken"] > 5


@pytest.mark.parametrize("unit", ["://", "://a:", "a:", "a", "a:b@", "://a?", "https", "a:a/", "@", "://a@", "'"])
def test_long_text_is_read_once(unit):
    """A pattern that went back over it would not finish."""
    assert redact(f"{unit * 100_000} https://me:{SECRET}@host").endswith(" https://host")


if __name__ == "__main__":
    counts, deadline = Counter(), time.monotonic() + float(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(int(sys.argv[1]))):
            for parser in PARSERS:
                try:
                    counts[parser.__name__, parser(Random(seed), Path(scratch))] += 1
                except Exception as error:
                    counts[parser.__name__, "FAILED"] += 1
                    print(f"{parser.__name__}, seed {seed}: {error!r:.200}")
    print(dict(counts))
