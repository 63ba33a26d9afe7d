import os
import subprocess
import sys
import types

import pytest

from crosstune.feeds.fingerprint import Opaque, fingerprint

# Each defines `f`, whose result depends on the number that is filled in.
PROGRAMS = [
    "def f(row): return row + '@'",
    "N = @\ndef f(row): return [N for _ in row]",
    "def helper(): return @\ndef f(row): return helper()",
    "def make(n): return lambda row: n\nf = make(@)",
    "def f(row, n=@): return n",
    "def f(row):\n  import json\n  return json.dumps(@)",
    "def f(row, *, n=@): return n",
    "def f(row): return f.n\nf.n = @",
    "import functools\nf = functools.partial(lambda n, row: n, @)",
    "import functools\n@@functools.cache\ndef g(): return @\ndef f(row): return g()",
    "import re\nP = re.compile('@')\ndef f(row): return P.sub('', row)",
    "import json\nT = {'a': [{'x', '@'}]}\ndef f(row): return json.dumps(len(T))",
    "import numpy as np\nA = np.full(5000, 0)\nA[2500] = @\ndef f(row): return np.sum(A)",
    "import types\nm = types.ModuleType('mine')\nm.N = @\ndef f(row): return m.N",
    "f = 'Question @: {}'.format",
    "import operator\nf = operator.itemgetter('@')",
    "import string\nf = string.Template('@ $a').substitute",
    "class C:\n  def __init__(s, n): s.n = n\n  def __call__(s, row): return s.n\nf = C(@)",
    "class C:\n  __slots__ = ('n',)\n  def go(s, row): return s.n\nc = C()\nc.n = @\nf = c.go",
    "class B:\n  @@property\n  def n(s): return @\nclass C(B):\n  def go(s, row): return s.n\nf = C().go",
    "class C:\n  def __getstate__(s): return {}\n  def go(s, row): return s.n\nc = C()\nc.n = @\nf = c.go",
    "import dataclasses\n@@dataclasses.dataclass\nclass C:\n  n: int\n  def go(s): return s.n\nf = C(@).go",
    "import attrs\n@@attrs.frozen\nclass C:\n  n: int\n  def __call__(s, row): return s.n\nf = C(@)",
    "import enum\nclass E(enum.Enum):\n  A = @\ndef f(row): return E.A.value",
    "class T:\n  def fingerprint_parts(s): return [@]\n  def go(s, row): pass\nf = T().go",
    "N = @\nclass T:\n  def fingerprint_parts(s): return []\n  def go(s, row): return s.inner()\n"
    "  @@classmethod\n  def inner(c): return N\nf = T().go",
]


def define(program, number=1):
    namespace = {"__name__": "mine"}
    exec(program.replace("@@", "\0").replace("@", str(number)).replace("\0", "@"), namespace)
    return namespace["f"]


@pytest.fixture(autouse=True)
def module(monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", types.ModuleType("mine"))


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_changes_when_the_result_could_and_only_then(program):
    assert fingerprint(define(program, 1)) == fingerprint(define(program, 1))
    assert fingerprint(define(program, 1)) != fingerprint(define(program, 2))


@pytest.mark.parametrize(
    "program",
    [
        "def f(row): return open('prompt.txt').read()",
        "from pathlib import Path\nP = Path('prompt.txt')\ndef f(row): return P.read_text()",
        "import os\ndef f(row): return os.environ['A']",
        "from os import getenv\ndef f(row): return getenv('A')",
        "from time import time\ndef f(row): return time()",
        "from datetime import date\ndef f(row): return date.today()",
        "from random import choice\ndef f(row): return choice(row)",
        "import numpy as np\ndef f(row): return np.random.rand()",
        "from numpy.random import rand\ndef f(row): return rand()",
        "def f(row):\n  import my_prompts\n  return my_prompts.A",
        "def f(row):\n  from .html import A\n  return A",
        "def f(row): return globals()['A']",
        "import threading\nL = threading.Lock()\ndef f(row): return L",
        "I = (n for n in range(9))\ndef f(row): return next(I)",
    ],
)
def test_what_cannot_be_seen_through_is_refused(program):
    with pytest.raises(Opaque):
        fingerprint(define(program))


def test_an_object_that_describes_itself_is_known_by_that_and_by_its_source(tmp_path):
    source = tmp_path / "mine.py"
    sys.modules["mine"].__file__ = str(source)
    source.write_text("one")
    method = define(
        "import os\nclass T:\n  def fingerprint_parts(s): return []\n  def go(s, row): pass\n"
        "  def loss(s): return os.environ\nf = T().go"
    )
    before = fingerprint(method)
    method.__self__.model = os.environ
    assert fingerprint(method) == before
    source.write_text("two")
    assert fingerprint(method) != before


def test_it_is_the_same_in_another_process():
    code = (
        "from crosstune.feeds.fingerprint import fingerprint\n"
        "WORDS = set('abcdefgh')\n"
        "print(fingerprint(lambda row: row in WORDS or row in {'x', 'y', 'z'}))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
