"""The special functions of probability and statistics."""

from unidev._array.array import UniArray
from unidev._functions.special._evaluate import Value, evaluate


def bdtr(k: Value, n: Value, p: Value, /) -> UniArray:
    """The binomial distribution: the probability of at most `k` successes in `n` trials."""
    return evaluate("bdtr", k, n, p)


def bdtrc(k: Value, n: Value, p: Value, /) -> UniArray:
    """`1 - bdtr(k, n, p)`."""
    return evaluate("bdtrc", k, n, p)


def bdtri(k: Value, n: Value, y: Value, /) -> UniArray:
    """The `p` at which `bdtr(k, n, p)` is `y`."""
    return evaluate("bdtri", k, n, y)


def betainc(a: Value, b: Value, x: Value, /) -> UniArray:
    """The regularised incomplete beta function."""
    return evaluate("betainc", a, b, x)


def betaincinv(a: Value, b: Value, y: Value, /) -> UniArray:
    """The `x` at which `betainc(a, b, x)` is `y`."""
    return evaluate("betaincinv", a, b, y)


def boxcox(x: Value, lmbda: Value, /) -> UniArray:
    """The Box-Cox transform, `(x**lmbda - 1) / lmbda`."""
    return evaluate("boxcox", x, lmbda)


def boxcox1p(x: Value, lmbda: Value, /) -> UniArray:
    """`boxcox(1 + x, lmbda)`, accurate near zero."""
    return evaluate("boxcox1p", x, lmbda)


def chdtr(v: Value, x: Value, /) -> UniArray:
    """The chi-square distribution function with `v` degrees of freedom."""
    return evaluate("chdtr", v, x)


def chdtrc(v: Value, x: Value, /) -> UniArray:
    """`1 - chdtr(v, x)`."""
    return evaluate("chdtrc", v, x)


def chdtri(v: Value, p: Value, /) -> UniArray:
    """The `x` at which `chdtrc(v, x)` is `p`."""
    return evaluate("chdtri", v, p)


def entr(x: Value, /) -> UniArray:
    """`-x * log(x)`, and 0 at 0."""
    return evaluate("entr", x)


def erf(x: Value, /) -> UniArray:
    """The error function."""
    return evaluate("erf", x)


def erfc(x: Value, /) -> UniArray:
    """`1 - erf(x)`, accurate for large `x`."""
    return evaluate("erfc", x)


def erfcx(x: Value, /) -> UniArray:
    """`exp(x**2) * erfc(x)`."""
    return evaluate("erfcx", x)


def erfinv(y: Value, /) -> UniArray:
    """The inverse of `erf`."""
    return evaluate("erfinv", y)


def expit(x: Value, /) -> UniArray:
    """The logistic function, `1 / (1 + exp(-x))`."""
    return evaluate("expit", x)


def fdtr(dfn: Value, dfd: Value, x: Value, /) -> UniArray:
    """The F distribution function."""
    return evaluate("fdtr", dfn, dfd, x)


def fdtrc(dfn: Value, dfd: Value, x: Value, /) -> UniArray:
    """`1 - fdtr(dfn, dfd, x)`."""
    return evaluate("fdtrc", dfn, dfd, x)


def fdtri(dfn: Value, dfd: Value, p: Value, /) -> UniArray:
    """The `x` at which `fdtr(dfn, dfd, x)` is `p`."""
    return evaluate("fdtri", dfn, dfd, p)


def gammainc(a: Value, x: Value, /) -> UniArray:
    """The regularised lower incomplete gamma function."""
    return evaluate("gammainc", a, x)


def gammaincc(a: Value, x: Value, /) -> UniArray:
    """`1 - gammainc(a, x)`."""
    return evaluate("gammaincc", a, x)


def gammainccinv(a: Value, y: Value, /) -> UniArray:
    """The `x` at which `gammaincc(a, x)` is `y`."""
    return evaluate("gammainccinv", a, y)


def gammaincinv(a: Value, y: Value, /) -> UniArray:
    """The `x` at which `gammainc(a, x)` is `y`."""
    return evaluate("gammaincinv", a, y)


def gdtr(a: Value, b: Value, x: Value, /) -> UniArray:
    """The gamma distribution function with rate `a` and shape `b`."""
    return evaluate("gdtr", a, b, x)


def gdtrc(a: Value, b: Value, x: Value, /) -> UniArray:
    """`1 - gdtr(a, b, x)`."""
    return evaluate("gdtrc", a, b, x)


def huber(delta: Value, r: Value, /) -> UniArray:
    """The Huber loss of the residual `r`."""
    return evaluate("huber", delta, r)


def inv_boxcox(y: Value, lmbda: Value, /) -> UniArray:
    """The inverse of `boxcox`."""
    return evaluate("inv_boxcox", y, lmbda)


def inv_boxcox1p(y: Value, lmbda: Value, /) -> UniArray:
    """The inverse of `boxcox1p`."""
    return evaluate("inv_boxcox1p", y, lmbda)


def kl_div(x: Value, y: Value, /) -> UniArray:
    """`x * log(x / y) - x + y`."""
    return evaluate("kl_div", x, y)


def log_ndtr(x: Value, /) -> UniArray:
    """`log(ndtr(x))`, accurate far into the tail."""
    return evaluate("log_ndtr", x)


def logit(p: Value, /) -> UniArray:
    """`log(p / (1 - p))`, the inverse of `expit`."""
    return evaluate("logit", p)


def nbdtr(k: Value, n: Value, p: Value, /) -> UniArray:
    """The negative binomial distribution: the probability of at most `k` failures before `n` successes."""
    return evaluate("nbdtr", k, n, p)


def nbdtrc(k: Value, n: Value, p: Value, /) -> UniArray:
    """`1 - nbdtr(k, n, p)`."""
    return evaluate("nbdtrc", k, n, p)


def nbdtri(k: Value, n: Value, y: Value, /) -> UniArray:
    """The `p` at which `nbdtr(k, n, p)` is `y`."""
    return evaluate("nbdtri", k, n, y)


def ndtr(x: Value, /) -> UniArray:
    """The standard normal distribution function."""
    return evaluate("ndtr", x)


def ndtri(p: Value, /) -> UniArray:
    """The inverse of `ndtr`."""
    return evaluate("ndtri", p)


def pdtr(k: Value, m: Value, /) -> UniArray:
    """The Poisson distribution: the probability of at most `k` events where `m` are expected."""
    return evaluate("pdtr", k, m)


def pdtrc(k: Value, m: Value, /) -> UniArray:
    """`1 - pdtr(k, m)`."""
    return evaluate("pdtrc", k, m)


def pdtri(k: Value, y: Value, /) -> UniArray:
    """The `m` at which `pdtr(k, m)` is `y`."""
    return evaluate("pdtri", k, y)


def pseudo_huber(delta: Value, r: Value, /) -> UniArray:
    """A smooth form of `huber`."""
    return evaluate("pseudo_huber", delta, r)


def rel_entr(x: Value, y: Value, /) -> UniArray:
    """`x * log(x / y)`, and 0 where `x` is 0."""
    return evaluate("rel_entr", x, y)


def xlog1py(x: Value, y: Value, /) -> UniArray:
    """`x * log1p(y)`, and 0 where `x` is 0."""
    return evaluate("xlog1py", x, y)


def xlogy(x: Value, y: Value, /) -> UniArray:
    """`x * log(y)`, and 0 where `x` is 0."""
    return evaluate("xlogy", x, y)
