"""Richardson-Lucy deconvolution that alternates a CuPy RawKernel with a jitted JAX step.

The two frameworks work on the same memory. A strict trace proves that the loop copies nothing and never makes the
host wait for the GPU. Without a GPU, NumPy takes CuPy's place.
"""

import argparse
import importlib.util
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave CuPy some of the GPU.

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageOps

import unidev as ud

EPSILON = 1e-6

RATIO_KERNEL = r"""
extern "C" __global__ void ratio(const float* observed, const float* estimate, const float* taps, int radius,
                                 int height, int width, float epsilon, float* out) {
    long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= 3LL * height * width) return;
    int channel = at % 3, x = at / 3 % width, y = at / 3 / width;
    float blurred = 0;
    for (int dy = -radius; dy <= radius; dy++)
        for (int dx = -radius; dx <= radius; dx++) {
            long long row = min(max(y + dy, 0), height - 1), column = min(max(x + dx, 0), width - 1);
            blurred += taps[dy + radius] * taps[dx + radius] * estimate[(row * width + column) * 3 + channel];
        }
    out[at] = observed[at] / (blurred + epsilon);
}
"""


def gaussian_taps(sigma):
    offsets = np.arange(-np.ceil(3 * sigma), np.ceil(3 * sigma) + 1)
    taps = np.exp(-0.5 * (offsets / sigma) ** 2)
    return (taps / taps.sum()).astype(np.float32)


def blur(xp, image, taps):
    height, width, _ = image.shape
    radius = len(taps) // 2
    padded = xp.pad(image, ((radius, radius), (radius, radius), (0, 0)), mode="edge")
    rows = sum(tap * padded[at : at + height] for at, tap in enumerate(taps))
    return sum(tap * rows[:, at : at + width] for at, tap in enumerate(taps))


def ratio_on_gpu(observed, taps):
    """The first half of a step, as a hand-written kernel."""
    import cupy

    kernel = cupy.RawKernel(RATIO_KERNEL, "ratio")
    observed, taps = ud.to([observed, taps], "cupy")
    sizes = np.int32([len(taps) // 2, *observed.shape[:2]])

    def ratio(estimate):
        out = cupy.empty_like(observed)
        kernel((-(-out.size // 256),), (256,), (observed, estimate, taps, *sizes, np.float32(EPSILON), out))
        return out

    return ratio


def ratio_on_host(observed, taps):
    def ratio(estimate):
        # JAX shares host memory only if it starts on a 64-byte boundary.
        memory = np.empty(observed.size + 16, np.float32)
        out = memory[-memory.ctypes.data % 64 // 4 :][: observed.size].reshape(observed.shape)
        return np.divide(observed, blur(np, estimate, taps) + EPSILON, out=out)

    return ratio


def deblur(observed, taps, steps):
    on_gpu = importlib.util.find_spec("cupy") is not None and jax.default_backend() == "gpu"
    partner, ratio = ("cupy", ratio_on_gpu(observed, taps)) if on_gpu else ("numpy", ratio_on_host(observed, taps))
    print(f"Alternating {partner} and jax on the {'GPU' if on_gpu else 'CPU'}.")
    update = jax.jit(lambda estimate, ratio: estimate * blur(jnp, ratio, taps))
    estimate = ud.to(observed, "jax:cuda" if on_gpu else "jax:cpu")

    with ud.trace(strict=True) as trace:
        for step in range(1, steps + 1):
            with ud.borrow(estimate, partner) as view:
                quotient = ratio(view)
            estimate = update(estimate, ud.to(quotient, "jax", copy=False))
            if step % 10 == 0 or step == steps:
                print(f"  step {step} of {steps}", flush=True)

    shares, copies, waits = (trace.totals[kind] for kind in ("share", "copy", "host wait"))
    print(
        f"The loop shared {shares.events} arrays ({shares.nbytes / 2**20:.0f} MiB) and copied {copies.events}, "
        f"with {trace.totals['stream wait'].events} waits between streams and {waits.events} by the host."
    )
    return ud.to(estimate, "numpy")


def deblur_in_numpy(observed, taps, steps):
    estimate = observed
    for _ in range(steps):
        estimate = estimate * blur(np, observed / (blur(np, estimate, taps) + EPSILON), taps)
    return estimate


def load(path):
    """A photograph as float32 RGB between 0 and 1."""
    if path is None:
        from skimage.data import astronaut  # Eileen Collins, by NASA; public domain.

        return astronaut() / np.float32(255)
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # Converting deep grey would clip it, or round it to black.
        grey = np.asarray(image, np.float32)
        if not (np.isfinite(grey) & (grey >= 0)).all():
            raise ValueError("it has pixels that are negative or not finite")
        white = max(grey.max(), 1 if image.mode == "F" else 65535)
        return np.dstack([grey / white] * 3)
    return np.asarray(image.convert("RGBA"))[..., :3] / np.float32(255)


def psnr(image, original):
    return -10 * np.log10(max(np.mean((image - original) ** 2), 1e-12))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="a photograph to blur and restore (default: one from scikit-image)")
    parser.add_argument("--already-blurred", action="store_true", help="restore the image as it is")
    parser.add_argument("--sigma", type=float, default=2.0, help="the blur's width in pixels (default: 2)")
    parser.add_argument("--steps", type=int, default=40, help="default: 40")
    parser.add_argument("--output", default="deblur.png", help="the before-and-after picture (default: deblur.png)")
    arguments = parser.parse_args()
    if not 0 < arguments.sigma <= 50 or arguments.steps < 1:
        parser.error("--sigma must be above 0 and at most 50, and --steps at least 1")
    if arguments.image and os.path.realpath(arguments.image) == os.path.realpath(arguments.output):
        parser.error("the output would overwrite the image; pass another --output")
    try:
        original = load(arguments.image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"deblur: cannot read {arguments.image!r}: {getattr(error, 'strerror', None) or error}")

    taps = gaussian_taps(arguments.sigma)
    observed = np.ascontiguousarray(original if arguments.already_blurred else blur(np, original, taps))
    restored = deblur(observed, taps, arguments.steps)

    difference = np.abs(restored - deblur_in_numpy(observed, taps, arguments.steps)).max()
    if not difference < 1e-3:
        sys.exit(f"deblur: the result differs from plain NumPy's by {difference:.2g}")
    print(f"It matches plain NumPy to {difference:.1e}.")
    if not arguments.already_blurred:
        print(f"PSNR: {psnr(observed, original):.1f} dB blurred, {psnr(restored, original):.1f} dB restored.")
    picture = (np.hstack([observed, restored]).clip(0, 1) * 255).round().astype(np.uint8)
    try:
        Image.fromarray(picture).save(arguments.output)
    except (OSError, ValueError) as error:
        sys.exit(f"deblur: cannot write {arguments.output!r}: {getattr(error, 'strerror', None) or error}")
    print(f"Saved before and after to {arguments.output}.")


if __name__ == "__main__":
    main()
