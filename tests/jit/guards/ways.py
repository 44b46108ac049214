"""Ways for an op to read Python's state.

Each is the source of a module. `read()` gives 2 at first, and 5 after the text that follows `--`
has run in the module.
"""

PRELUDE = """
import collections, configparser, contextvars, copy, dataclasses, enum, functools, itertools
import json, operator, os, sys, threading, types, weakref, array, pickle, time, random
import numpy as np
from types import SimpleNamespace as Space

class Plain:
    def __init__(self, gain=2): self.gain = gain
"""

FOLLOWED = {
    # Variables.
    "global": "g = 2\ndef read(): return g -- g = 5",
    "hidden builtin": "def read(): return abs(-2) -- abs = lambda _: 5",
    "deleted global": "abs = lambda _: 2\ndef read(): return abs(5) -- del abs",
    "own builtins": """
__builtins__ = {**__builtins__, 'g': 2}
def read(): return g -- __builtins__['g'] = 5""",
    "globals()": "g = 2\ndef read(): return globals()['g'] -- g = 5",
    "globals().get": "def read(): return globals().get('g', 2) -- g = 5",
    "eval": "g = 2\ndef read(): return eval('g') -- g = 5",
    "eval with names": "d = {'g': 2}\ndef read(): return eval('g', {}, d) -- d['g'] = 5",
    "closure": """
def make(g):
    def put(v):
        nonlocal g
        g = v
    return lambda: (lambda: g)(), put
read, put = make(2) -- put(5)""",
    "class body": "g = 2\ndef read():\n class C: v = g\n return C.v -- g = 5",
    "module": "m = types.ModuleType('m'); m.g = 2\ndef read(): return m.g -- m.g = 5",
    "import inside": """
m = sys.modules['settings_of_a_test'] = types.ModuleType('settings_of_a_test'); m.g = 2
def read():
    from settings_of_a_test import g
    return g -- m.g = 5""",
    "module's __getattr__": """
m, d = types.ModuleType('m'), {'g': 2}; m.__getattr__ = d.__getitem__
def read(): return m.g -- d['g'] = 5""",
    "sign of zero": "g = 0.0\ndef read(): return 5 if str(g) == '-0.0' else 2 -- g = -0.0",
    "1 or True": "g = 1\ndef read(): return 5 if g is True else 2 -- g = True",
    "300 names": "".join(f"g{i} = 0\n" for i in range(300))
    + f"s = Plain()\ndef read(): return {'+'.join(f'g{i}' for i in range(300))} + s.gain"
    + " -- s.gain = 5",
    # Functions.
    "helper's argument": """
s = Space(gain=2)
f = lambda c: c.gain
read = lambda: f(s) -- s.gain = 5""",
    "helper rebound": "f = lambda: 2\ndef read(): return f() -- f = lambda: 5",
    "helper's result": "s = Plain()\nf = lambda: s\ndef read(): return f().gain -- s.gain = 5",
    "__code__": "def read(): return 2 -- read.__code__ = (lambda: 5).__code__",
    "__code__ of a method": """
class C:
    def f(self): return 2
c = C()
def read(): return c.f() -- C.f.__code__ = (lambda self: 5).__code__""",
    "__code__ through map": """
def f(_): return 2
def read(): return sum(map(f, [0])) -- f.__code__ = (lambda _: 5).__code__""",
    "default argument": "def read(g=2): return g -- read.__defaults__ = (5,)",
    "keyword default": "def read(*, g=2): return g -- read.__kwdefaults__['g'] = 5",
    "signature": """
import inspect
def f(g=2): pass
def read(): return inspect.signature(f).parameters['g'].default -- f.__defaults__ = (5,)""",
    "mutable default": "def read(g=[2]): return g[0] -- read.__defaults__[0][0] = 5",
    "function's attribute": "def read(): return read.g\nread.g = 2 -- read.g = 5",
    "partial": "s = Plain()\nread = functools.partial(lambda c: c.gain, s) -- s.gain = 5",
    "partial's keyword": "read = functools.partial(lambda g: g, g=2) -- read.keywords['g'] = 5",
    "decorator": """
s = Plain()
def twice(f): return functools.wraps(f)(lambda *a, **k: f(*a, **k))
@twice
def read(): return s.gain -- s.gain = 5""",
    "generator": """
s = Plain()
def f():
 yield 0
 yield s.gain
read = lambda: sum(f()) -- s.gain = 5""",
    "except": """
s = Plain()
def read():
    try: return 0 + [1 // 0 for _ in 'a'][0]
    except ZeroDivisionError: return s.gain -- s.gain = 5""",
    "with": """
import contextlib
s = Plain()
@contextlib.contextmanager
def given(): yield s.gain
def read():
    with given() as g: return g -- s.gain = 5""",
    "cached object": """
get = functools.cache(lambda: Plain()); get()
def read(): return get().gain -- get().gain = 5""",
    "cache filled by the trace": """
get = functools.cache(lambda: Plain())
def read(): return get().gain -- get().gain = 5""",
    "file read once": """
@functools.cache
def get(kind): return {'g': kind(FILE.read_text())}
def read(): return get(kind=int)['g'] -- get(kind=int)['g'] = 5""",
    "cache cleared": """
g = 2
get = functools.cache(lambda: g); get()
def read(): return get() -- g = 5; get.cache_clear()""",
    "cached method cleared": """
class C(Plain):
    @functools.cache
    def f(self, by): return self.gain * by
c = C()
def read(): return c.f(by=1) -- c.gain = 5; C.f.cache_clear()""",
    "singledispatch": """
f = functools.singledispatch(lambda v: 2)
def read(): return f(1) -- f.register(int, lambda v: 5)""",
    # Objects and classes.
    "attribute": "s = Plain()\ndef read(): return s.gain -- s.gain = 5",
    "nested": """
s = Space(a=Space(b=Plain()))
def read(): return s.a.b.gain -- s.a = Space(b=Plain(5))""",
    "method": """
class C:
    training = True
    def gain(self): return 2 if self.training else 5
read = C().gain -- read.__self__.training = False""",
    "class default": "class C: g = 2\nc = C()\ndef read(): return c.g -- C.g = 5",
    "default overridden": "class C: g = 2\nc = C()\ndef read(): return c.g -- c.g = 5",
    "override deleted": "class C: g = 5\nc = C(); c.g = 2\ndef read(): return c.g -- del c.g",
    "subclass overrides": "class B: g = 2\nclass C(B): pass\ndef read(): return C.g -- C.g = 5",
    "__init__ added": """
class C: g = 2
def read(): return C().g -- C.__init__ = lambda self: setattr(self, 'g', 5)""",
    "class's name": "C = type('2', (), {})\ndef read(): return C.__name__ -- C.__name__ = '5'",
    "new instance": "class C: g = 2\ndef read(): return C().g -- C.g = 5",
    "new instance's __init__": """
def read(): return Plain().gain -- Plain.__init__.__defaults__ = (5,)""",
    "method on the instance": """
class C:
    def f(self): return 2
c = C()
def read(): return c.f() -- c.f = lambda: 5""",
    "method replaced": """
class C:
    def f(self): return 2
c = C()
def read(): return c.f() -- C.f = lambda self: 5""",
    "static method": """
g = 2
class C: f = staticmethod(lambda: g)
def read(): return C.f() -- g = 5""",
    "class method": """
class C:
    g = 2
    f = classmethod(lambda cls: cls.g)
def read(): return C().f() -- C.g = 5""",
    "inherited method": """
class B(Plain):
    def f(self): return self.gain
class C(B): pass
c = C()
def read(): return c.f() -- c.gain = 5""",
    "super": """
class B:
    def f(self): return 2
class C(B):
    def f(self): return super().f()
read = C().f -- B.f = lambda self: 5""",
    "__class__": """
class B: f = lambda self: 2
class C: f = lambda self: 5
c = B()
def read(): return c.f() -- c.__class__ = C""",
    "isinstance": """
class C(Plain): pass
c = Plain()
def read(): return 5 if isinstance(c, C) else 2 -- c.__class__ = C""",
    "metaclass": "class M(type): g = 2\nclass C(metaclass=M): pass\nread = lambda: C.g -- M.g = 5",
    "property": """
class C(Plain): p = property(lambda self: self.gain)
c = C()
def read(): return c.p -- c.gain = 5""",
    "property replaced": """
class C: p = property(lambda self: 2)
c = C()
def read(): return c.p -- C.p = 5""",
    "native property": """
class C(Plain): p = property(operator.attrgetter('gain'))
c = C()
def read(): return c.p -- c.gain = 5""",
    "cached property": """
class C:
    @functools.cached_property
    def p(self): return 2
c = C()
def read(): return c.p -- c.p = 5""",
    "descriptor": """
class D(Plain):
    def __get__(self, *_): return self.gain
d = D()
class C: p = d
def read(): return C().p -- d.gain = 5""",
    "filled on first use": """
s = Plain(None)
def read():
    if s.gain is None: s.gain = 2
    return s.gain -- s.gain = 5""",
    "made on first use": """
s = Space(ready=False)
def read():
    if not s.ready: s.inner, s.ready = Plain([2]), True
    return s.inner.gain[0] -- s.inner.gain[0] = 5""",
    "class made by a call": """
import abc
C = abc.ABCMeta('C', (), {'f': lambda self: 2, '__module__': 'abc'}); c = C()
def read(): return c.f() -- C.f = lambda self: 5""",
    "an op's attribute": """
import te_ops
o = te_ops.op(lambda x: x); o.g = 2
def read(): return o.g -- o.g = 5""",
    "another op, on arrays": """
import te_ops
s = Plain(); o = te_ops.op(lambda x: x * float(s.gain))
def read(): return o(np.ones(2, 'float32'))[0] -- s.gain = 5""",
    "dataclass": """
@dataclasses.dataclass
class C: g: int = 2
c = C()
def read(): return c.g -- c.g = 5""",
    "asdict": """
@dataclasses.dataclass
class C: g: int = 2
c = C()
def read(): return dataclasses.asdict(c)['g'] -- c.g = 5""",
    "replace": """
@dataclasses.dataclass(frozen=True)
class C:
    g: int = 2
    h: int = 0
c = C()
def read(): return dataclasses.replace(c, h=1).g -- object.__setattr__(c, 'g', 5)""",
    "slots": "class C: __slots__ = 'g',\nc = C(); c.g = 2\ndef read(): return c.g -- c.g = 5",
    "named tuple": """
s = collections.namedtuple('T', 'a')(Plain())
def read(): return s.a.gain -- s.a.gain = 5""",
    "enum": """
E = enum.Enum('E', {'A': 2, 'B': 5}); s = Plain(E.A)
def read(): return s.gain.value -- s.gain = E.B""",
    "__call__": "class C(Plain): __call__ = lambda self: self.gain\nread = C() -- read.gain = 5",
    "__call__ replaced": """
class C: __call__ = lambda self: 2
read = C() -- C.__call__ = lambda self: 5""",
    "__float__": """
class C(Plain):
    def __float__(self): return float(self.gain)
c = C()
def read(): return float(c) -- c.gain = 5""",
    "operator replaced": """
class C:
    def __neg__(self): return 2
c = C()
def read(): return -c -- C.__neg__ = lambda self: 5""",
    "__getattr__": """
class C:
    d = {'g': 2}
    def __getattr__(self, name): return self.d[name]
c = C()
def read(): return c.g -- c.d['g'] = 5""",
    "__getattr__ passed over": """
class C:
    def __getattr__(self, name): return 2
c = C()
def read(): return c.g -- c.g = 5""",
    "__getattribute__": """
class C(Plain):
    def __getattribute__(self, name): return super().__getattribute__(name.lower())
c = C()
def read(): return c.GAIN -- c.gain = 5""",
    "dict with attributes": """
class C(dict): __getattr__ = dict.__getitem__
c = C(g=2)
def read(): return c.g -- c['g'] = 5""",
    "dict with attributes by get": """
class C(dict): __getattr__ = dict.get
c = C()
def read(): return c.g or 2 -- c['g'] = 5""",
    "getattr": "s = Plain()\ndef read(): return getattr(s, 'GAIN'.lower()) -- s.gain = 5",
    "getattr's default": "s = Plain()\ndef read(): return getattr(s, 'g', 2) -- s.g = 5",
    "hasattr": "s = Plain()\ndef read(): return 5 if hasattr(s, 'g') else 2 -- s.g = 0",
    "vars": "s = Plain()\ndef read(): return vars(s)['gain'] -- s.gain = 5",
    "__dict__ replaced": """
s = Plain()
def read(): return s.__dict__['gain'] -- s.__dict__ = {'gain': 5}""",
    "attrgetter": """
s = Space(a=Plain())
read = lambda: operator.attrgetter('a.gain')(s) -- s.a.gain = 5""",
    "attrgetter in map": """
s = [Plain()]
def read(): return sum(map(operator.attrgetter('gain'), s)) -- s[0].gain = 5""",
    "dotted path": """
s = Space(a=Plain())
def read(): return functools.reduce(getattr, 'a.gain'.split('.'), s) -- s.a.gain = 5""",
    "format": "s = Plain()\ndef read(): return int('{0.gain}'.format(s)) -- s.gain = 5",
    "f-string": "s = [2]\ndef read(): return int(f'{s}'[1]) -- s[0] = 5",
    "dir": "s = Plain()\ndef read(): return 5 if 'g' in dir(s) else 2 -- s.g = 0",
    "pickle": "s = Space(g=[2])\nread = lambda: pickle.loads(pickle.dumps(s)).g[0] -- s.g[0] = 5",
    "argparse": """
import argparse
s = argparse.Namespace(g=2)
def read(): return (lambda g: g)(**vars(s)) -- s.g = 5""",
    "copy": "s = Plain()\ndef read(): return copy.copy(s).gain -- s.gain = 5",
    "deepcopy": """
s = Space(a=[Plain()])
read = lambda: copy.deepcopy(s).a[0].gain -- s.a[0].gain = 5""",
    "match": """
s = Plain({'g': [2]})
def read():
    match s:
        case Plain(gain={'g': [g]}): return g -- s.gain['g'][0] = 5""",
    "weak reference": "s = Plain(); r = weakref.ref(s)\ndef read(): return r().gain -- s.gain = 5",
    "weak proxy": "s = Plain(); r = weakref.proxy(s)\ndef read(): return r.gain -- s.gain = 5",
    "thread local": "s = threading.local(); s.g = 2\ndef read(): return s.g -- s.g = 5",
    "context variable": """
v = contextvars.ContextVar('v', default=2)
read = lambda: v.get() -- v.set(5)""",
    # Containers.
    "computed key": """
d = {f'k{i}': 2 for i in range(99)}
read = lambda: d['k%d' % 70] -- d['k70'] = 5""",
    "key added": "d = {}\ndef read(): return d.get('g', 2) -- d['g'] = 5",
    "KeyError": """
d = {}
def read():
    try: return d['g']
    except KeyError: return 2 -- d['g'] = 5""",
    "in a dict": "d = {}\ndef read(): return 5 if (1, 2) in d else 2 -- d[1, 2] = 0",
    "in a set": "s = set()\ndef read(): return 5 if 'a' in s else 2 -- s.add('a')",
    "in a list": "s = []\ndef read(): return 5 if 'a' in s else 2 -- s.append('a')",
    "values": "d = {'a': 2}\ndef read(): return sum(d.values()) -- d['b'] = 3",
    "kept view": "d = {'a': 2}; v = d.values()\ndef read(): return sum(v) -- d['a'] = 5",
    "order": """
d = collections.OrderedDict(a=2, b=5)
def read(): return next(iter(d.values())) -- d.move_to_end('a')""",
    "**": "d = {'gain': 2}\ndef read(): return Plain(**d).gain -- d['gain'] = 5",
    "*": "s = [2]\ndef read(): return Plain(*s).gain -- s[0] = 5",
    "merged": "d = {}\ndef read(): return ({'g': 2} | d)['g'] -- d['g'] = 5",
    "pairs": "s = [['g', 2]]\ndef read(): return dict(s)['g'] -- s[0][1] = 5",
    "update": "d = {'g': 2}\ndef read():\n e = {}\n e.update(d)\n return e['g'] -- d['g'] = 5",
    "defaultdict": """
d = collections.defaultdict(lambda: 2)
def read(): return d['g'] -- d['g'] = 5""",
    "ChainMap": "d = collections.ChainMap({}, {'g': 2})\ndef read(): return d['g'] -- d['g'] = 5",
    "mapping proxy": """
d = {'g': 2}; p = types.MappingProxyType(d)
read = lambda: p['g'] -- d['g'] = 5""",
    "bound get": "d = {'g': 2}\ndef read(): return sum(map(d.get, 'g')) -- d['g'] = 5",
    "long list": "s = [2] * 5000\ndef read(): return s[4000] -- s[4000] = 5",
    "last item": "s = [2]\ndef read(): return s[-1] -- s.append(5)",
    "slice": "s = [0, 2]\ndef read(): return s[1:][0] -- s[1] = 5",
    "length": "s = [0, 0]\ndef read(): return len(s) -- s += [0] * 3",
    "emptiness": "s = []\ndef read(): return 5 if s else 2 -- s.append(0)",
    "sum of a list": "s = [0] * 999 + [2]\ndef read(): return sum(s) -- s[500] = 3",
    "unpacked": "s = [2, 0]\ndef read():\n a, _ = s\n return a -- s[0] = 5",
    "loop": "s = [Plain()]\ndef read(): return sum([c.gain for c in s]) -- s.append(Plain(3))",
    "max by key": """
s = [Plain(1), Plain(2)]
def read(): return max(s, key=lambda c: c.gain).gain -- s[0].gain = 5""",
    "list in a tuple": "s = ([[2]],)\ndef read(): return np.sum(s) -- s[0][0][0] = 5",
    "comparison": "s = [[1]]\ndef read(): return 2 if s == [[1]] else 5 -- s[0][0] = 0",
    "deque": "s = collections.deque([2], 1)\ndef read(): return s[0] -- s.append(5)",
    "json": "d = {'a': [2]}\ndef read(): return json.loads(json.dumps(d))['a'][0] -- d['a'][0] = 5",
    "configparser": """
c = configparser.ConfigParser(); c['a'] = {'g': '2'}
def read(): return c.getint('a', 'g') -- c['a']['g'] = '5'""",
    "environment": """
os.environ['GAIN'] = '2'
def read(): return int(os.environ['GAIN']) -- os.environ['GAIN'] = '5'""",
    "getenv": "def read(): return int(os.getenv('GAIN', 2)) -- os.environ['GAIN'] = '5'",
    # Arrays.
    "array's element": "a = np.full(3, 2.0)\ndef read(): return a[1] -- a[1] = 5",
    "array's method": "a = np.ones(2)\ndef read(): return a.sum() -- a *= 2.5",
    "array in NumPy": "a = np.ones(2)\ndef read(): return np.sum(a) -- a *= 2.5",
    "array's view": "a = np.full((2, 2), 2); v = a[0]\ndef read(): return v.T[1] -- a[0, 1] = 5",
    "0-d array": "a = np.array(2.0)\ndef read(): return float(a) -- a[()] = 5",
    "array's shape": "a = np.ones((2, 5))\ndef read(): return a.shape[0] -- a.resize((5, 2))",
    "large array's element": "a = np.full(10**5, 2)\ndef read(): return a[777] -- a[777] = 5",
    "array copied into another": """
a = np.full(1, 2)
def read():
    b = np.zeros(1)
    b[:] = a
    return b[0] -- a[0] = 5""",
    "__array__": """
class C(Plain):
    def __array__(self, *_, **__): return self.gain
c = C(np.full(1, 2))
def read(): return np.asarray(c)[0] -- c.gain[0] = 5""",
    "array's record": """
a = np.full(1, 2, [('g', 'f4')]); r = a[0]
def read(): return r['g'] -- a['g'] = 5""",
    "mask": "a = np.ma.array([2, 3], mask=[0, 1])\nread = lambda: a.sum() -- a.mask = False",
    "polynomial": "p = np.polynomial.Polynomial([2])\ndef read(): return p(0) -- p.coef[0] = 5",
    "bytearray": "a = bytearray([2])\ndef read(): return a[0] -- a[0] = 5",
    "array.array": "a = array.array('f', [2])\ndef read(): return a[0] -- a[0] = 5",
    # PyTorch.
    "torch: attribute": """
m = torch.nn.LeakyReLU(2)
read = lambda: m.negative_slope -- m.negative_slope = 5""",
    "torch: eval": """
class M(torch.nn.Module):
    def forward(self): return 2 if self.training else 5
read = M() -- read.eval()""",
    "torch: child": """
m = torch.nn.Module(); m.child = torch.nn.ELU(2)
def read(): return m.child.alpha -- m.child = torch.nn.ELU(5)""",
    "torch: children": """
m = torch.nn.Sequential(torch.nn.ELU(2))
def read(): return sum(child.alpha for child in m) -- m.append(torch.nn.ELU(3))""",
    "torch: hook": """
class M(torch.nn.Module):
    def forward(self): return 2
read = M() -- read.register_forward_hook(lambda *_: 5)""",
    "torch: buffer": """
m = torch.nn.Module(); m.register_buffer('g', torch.tensor(2.0))
def read(): return m.g.item() -- m.g.fill_(5)""",
    "torch: parameter's data": """
m = torch.nn.PReLU(init=2)
def read(): return m.weight.tolist()[0] -- m.weight.data.fill_(5)""",
    "torch: float": "t = torch.tensor([2.0])\ndef read(): return float(t[0]) -- t += 3",
    "torch: large shape": """
m = torch.nn.Linear(2, 5000)
def read(): return m.weight.shape[1] -- m.weight.data = torch.ones(5000, 5)""",
    "torch: frozen": """
m = torch.nn.Linear(2, 5000)
def read(): return 2 if m.weight.requires_grad and len(m.weight) else 5
 -- m.requires_grad_(False)""",
    "torch: learning rate": """
o = Space(param_groups=[{'params': [torch.ones(9999)], 'lr': 2}])
def read(): return o.param_groups[0]['lr'] -- o.param_groups[0]['lr'] = 5""",
    # OmegaConf.
    "omegaconf: nested": """
c = omegaconf.OmegaConf.create({'a': {'g': 2}})
def read(): return c.a.g -- c.a.g = 5""",
    "omegaconf: interpolation": """
c = omegaconf.OmegaConf.create({'g': 2, 'a': ['${g}']})
def read(): return c['a'][0] -- c.g = 5""",
}

#: What the warning must name, and a module. `FILE` is a path that holds "2".
WARNED = {
    "clock": ("time()", "def read(): return time.time() * 0"),
    "date": ("now()", "import datetime\ndef read(): return datetime.datetime.now().year * 0"),
    "random": ("`Random`", "def read(): return random.random() * 0"),
    "random, by Python": ("`Random`", "def read(): return random.randint(2, 2)"),
    "NumPy's random": ("`RandomState`", "def read(): return np.random.rand() * 0"),
    "generator of NumPy's": ("`r`", "r = np.random.default_rng(0)\nread = lambda: r.normal() * 0"),
    "unseeded": ("default_rng()", "def read(): return np.random.default_rng().normal() * 0"),
    "file": ("open()", "def read():\n with open(FILE) as f: return int(f.read())"),
    "path": ("open()", "def read(): return int(FILE.read_text())"),
    "file's existence": ("stat()", "def read(): return os.path.exists(FILE)"),
    "file of NumPy's": ("loadtxt()", "def read(): return np.loadtxt(FILE)"),
    "iterator": ("`c`", "c = itertools.repeat(2)\ndef read(): return next(c)"),
    "running generator": ("`c`", "c = (2 for _ in range(99))\ndef read(): return next(c)"),
    "counter": ("`n`", "n = 0\ndef read():\n global n\n n += 1\n return n * 0"),
    "running mean": (
        "`gain`",
        "s = Plain()\ndef read():\n s.gain = s.gain / 2\n return 0",
    ),
    "queue": ("`q`", "q = [2] * 99\ndef read(): return q.pop()"),
    "log's length": ("`q`", "q = []\ndef read():\n q.append(0)\n return len(q) * 0"),
    "large array": ("`a`", "a = np.zeros(10**5)\ndef read(): return a.sum()"),
    "another thread": (
        "Thread.start()",
        "def read():\n t = threading.Thread(target=int)\n t.start()\n t.join()\n return 2",
    ),
    "torch: random": ("rand()", "def read(): return torch.rand(1).item() * 0"),
    "torch: grad mode": ("is_grad_enabled()", "def read(): return torch.is_grad_enabled() * 0"),
    "torch: large tensor": ("`t`", "t = torch.zeros(9999)\ndef read(): return t.sum().item()"),
}

#: `read()` stays 2, and the change must cause neither a new trace nor a warning.
IGNORED = {
    "another attribute": "s = Plain()\ndef read(): return getattr(s, 'gain') -- s.step = 1",
    "another key": "d = {'g': 2, 'n': 0}\ndef read(): return d['g'] + d.get('h', 0) -- d['n'] = 1",
    "another item": "s = [2, 0]\ndef read(): return s[0] -- s[1] = 1",
    "a branch not taken": "g = h = 2\ndef read(): return g if g else h -- h = 5",
    "an equal number": """
g = 2.0, float('nan')
def read(): return g[0] -- g = float('2'), float('nan')""",
    "elements, for a shape": "a = np.zeros((2, 10**5))\ndef read(): return a.shape[0] -- a += 1",
    "a count of traces": "n = 0\ndef read():\n global n\n n += 1\n return 2 -- n = 9",
    "a count in a list": "n = [0]\ndef read():\n n[0] += 1\n return 2 -- n[0] = 9",
    "a count in an object": "s = Plain()\ndef read():\n s.gain += 1\n return 2 -- s.gain = 9",
    "a log": "log = []\ndef read():\n log.append(1)\n return 2 -- log.clear()",
    "logging": """
import logging
def read():
    logging.getLogger('guards').info('at %s', [1])
    print(end='')
    return 2 -- logging.getLogger('guards').setLevel(1)""",
    "scratch space": "s = Plain()\ndef read():\n s.tmp = [2]\n return s.tmp.pop() -- s.tmp = None",
    "a flag put back": """
s = Plain()
def read():
    old, s.gain = s.gain, 7
    s.gain = old
    return s.gain -- pass""",
    "a seeded generator": """
def read(): return 2 + 0 * np.random.default_rng(0).normal() * random.Random(0).random() -- pass""",
    "temporaries in a cycle": """
def read():
    stack, rest = [1, 1], iter(range(9))
    def walk(): return stack.pop() + 0 * next(rest) + walk() if stack else 0
    return walk() -- pass""",
    "a large temporary": """
def read(): return np.ones(10**5)[:2].sum() + np.zeros(10**5).sum() -- pass""",
    "a lock": "lock = threading.Lock()\ndef read():\n with lock: return 2 -- pass",
    "pure functions": """
import fractions, math, re, decimal, string
def read():
    assert re.match('a', 'a'.upper().lower()) and np.finfo('float32').eps and decimal.Decimal(1)
    assert os.path.join('a', 'b') and sorted({1, 2}) and list[int] and np.dtype('f4').itemsize
    return float(fractions.Fraction(4, 2)) * math.prod([1]) -- pass""",
    "torch: constants": """
def read(): return torch.finfo(torch.half).bits / torch.tensor([8.0]).sum().item() -- pass""",
    "torch: weights": """
m = torch.nn.Linear(2, 5000)
def read(): return m.weight.size(1) if m.bias is not None else 0 -- m.weight.data += 1""",
    "omegaconf: another key": """
c = omegaconf.OmegaConf.create({'g': 2, 'step': 0})
def read(): return c.g -- c.step = 1""",
}
