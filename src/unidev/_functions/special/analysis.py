"""The special functions of analysis: gamma, Bessel, exponential and the like."""

from unidev._array.array import UniArray
from unidev._functions.special._evaluate import Value, evaluate


def beta(a: Value, b: Value, /) -> UniArray:
    """The beta function."""
    return evaluate("beta", a, b)


def betaln(a: Value, b: Value, /) -> UniArray:
    """`log(abs(beta(a, b)))`."""
    return evaluate("betaln", a, b)


def binom(n: Value, k: Value, /) -> UniArray:
    """The binomial coefficient, for real arguments."""
    return evaluate("binom", n, k)


def cbrt(x: Value, /) -> UniArray:
    """The real cube root."""
    return evaluate("cbrt", x)


def cosdg(x: Value, /) -> UniArray:
    """The cosine of an angle in degrees."""
    return evaluate("cosdg", x)


def cosm1(x: Value, /) -> UniArray:
    """`cos(x) - 1`, accurate near zero."""
    return evaluate("cosm1", x)


def cotdg(x: Value, /) -> UniArray:
    """The cotangent of an angle in degrees."""
    return evaluate("cotdg", x)


def digamma(x: Value, /) -> UniArray:
    """The derivative of `gammaln`."""
    return evaluate("digamma", x)


def ellipk(m: Value, /) -> UniArray:
    """The complete elliptic integral of the first kind."""
    return evaluate("ellipk", m)


def ellipkm1(p: Value, /) -> UniArray:
    """`ellipk(1 - p)`, accurate near zero."""
    return evaluate("ellipkm1", p)


def exp1(x: Value, /) -> UniArray:
    """The exponential integral E1."""
    return evaluate("exp1", x)


def exp2(x: Value, /) -> UniArray:
    """`2**x`."""
    return evaluate("exp2", x)


def exp10(x: Value, /) -> UniArray:
    """`10**x`."""
    return evaluate("exp10", x)


def expi(x: Value, /) -> UniArray:
    """The exponential integral Ei."""
    return evaluate("expi", x)


def expn(n: Value, x: Value, /) -> UniArray:
    """The generalised exponential integral of order `n`."""
    return evaluate("expn", n, x)


def exprel(x: Value, /) -> UniArray:
    """`(exp(x) - 1) / x`, accurate near zero."""
    return evaluate("exprel", x)


def gamma(x: Value, /) -> UniArray:
    """The gamma function."""
    return evaluate("gamma", x)


def gammaln(x: Value, /) -> UniArray:
    """`log(abs(gamma(x)))`."""
    return evaluate("gammaln", x)


def gammasgn(x: Value, /) -> UniArray:
    """The sign of `gamma(x)`."""
    return evaluate("gammasgn", x)


def hyp1f1(a: Value, b: Value, x: Value, /) -> UniArray:
    """The confluent hypergeometric function."""
    return evaluate("hyp1f1", a, b, x)


def hyp2f1(a: Value, b: Value, c: Value, x: Value, /) -> UniArray:
    """Gauss's hypergeometric function."""
    return evaluate("hyp2f1", a, b, c, x)


def i0(x: Value, /) -> UniArray:
    """The modified Bessel function of the first kind and order 0."""
    return evaluate("i0", x)


def i0e(x: Value, /) -> UniArray:
    """`exp(-abs(x)) * i0(x)`."""
    return evaluate("i0e", x)


def i1(x: Value, /) -> UniArray:
    """The modified Bessel function of the first kind and order 1."""
    return evaluate("i1", x)


def i1e(x: Value, /) -> UniArray:
    """`exp(-abs(x)) * i1(x)`."""
    return evaluate("i1e", x)


def j0(x: Value, /) -> UniArray:
    """The Bessel function of the first kind and order 0."""
    return evaluate("j0", x)


def j1(x: Value, /) -> UniArray:
    """The Bessel function of the first kind and order 1."""
    return evaluate("j1", x)


def k0(x: Value, /) -> UniArray:
    """The modified Bessel function of the second kind and order 0."""
    return evaluate("k0", x)


def k0e(x: Value, /) -> UniArray:
    """`exp(x) * k0(x)`."""
    return evaluate("k0e", x)


def k1(x: Value, /) -> UniArray:
    """The modified Bessel function of the second kind and order 1."""
    return evaluate("k1", x)


def k1e(x: Value, /) -> UniArray:
    """`exp(x) * k1(x)`."""
    return evaluate("k1e", x)


def loggamma(x: Value, /) -> UniArray:
    """The principal branch of `log(gamma(x))`."""
    return evaluate("loggamma", x)


def lpmv(m: Value, v: Value, x: Value, /) -> UniArray:
    """The associated Legendre function of order `m` and degree `v`."""
    return evaluate("lpmv", m, v, x)


def multigammaln(a: Value, d: int, /) -> UniArray:
    """The logarithm of the gamma function in `d` dimensions."""
    return evaluate("multigammaln", a, d)


def poch(z: Value, m: Value, /) -> UniArray:
    """The rising factorial, `gamma(z + m) / gamma(z)`."""
    return evaluate("poch", z, m)


def polygamma(n: Value, x: Value, /) -> UniArray:
    """The `n`th derivative of `digamma`."""
    return evaluate("polygamma", n, x)


def psi(x: Value, /) -> UniArray:
    """Another name for `digamma`."""
    return evaluate("psi", x)


def radian(d: Value, m: Value, s: Value, /) -> UniArray:
    """Degrees, minutes and seconds as radians."""
    return evaluate("radian", d, m, s)


def rgamma(x: Value, /) -> UniArray:
    """`1 / gamma(x)`."""
    return evaluate("rgamma", x)


def sinc(x: Value, /) -> UniArray:
    """`sin(pi * x) / (pi * x)`, and 1 at 0."""
    return evaluate("sinc", x)


def sindg(x: Value, /) -> UniArray:
    """The sine of an angle in degrees."""
    return evaluate("sindg", x)


def spence(x: Value, /) -> UniArray:
    """Spence's function, the dilogarithm of `1 - x`."""
    return evaluate("spence", x)


def tandg(x: Value, /) -> UniArray:
    """The tangent of an angle in degrees."""
    return evaluate("tandg", x)


def y0(x: Value, /) -> UniArray:
    """The Bessel function of the second kind and order 0."""
    return evaluate("y0", x)


def y1(x: Value, /) -> UniArray:
    """The Bessel function of the second kind and order 1."""
    return evaluate("y1", x)


def yn(n: Value, x: Value, /) -> UniArray:
    """The Bessel function of the second kind and order `n`."""
    return evaluate("yn", n, x)


def zeta(x: Value, q: Value = 1.0, /) -> UniArray:
    """Hurwitz's zeta function, which is Riemann's where `q` is 1."""
    return evaluate("zeta", x, q)


def zetac(x: Value, /) -> UniArray:
    """`zeta(x) - 1`, accurate for large `x`."""
    return evaluate("zetac", x)
