"""Plain NumPy programs. Each takes the module and a size, and gives its fields and its step.

A step takes the module and the fields, and returns the fields. It assigns through `put`, which for
JAX makes a new array.
"""

import numpy

# For JAX, whose arrays are never changed. Either spelling may be the quicker.
JAX_SPELLINGS = ("at", "pad")
jax_spelling = "at"


def put(array, key, value):
    if type(array).__module__[0] != "j":
        array[key] = value
        return array
    parts = (*(key if type(key) is tuple else [key]), *[slice(None)] * array.ndim)[: array.ndim]
    if jax_spelling == "at" or any(type(part) is not slice or part.step for part in parts):
        return array.at[key].set(value)
    np, spans = array.__array_namespace__(), list(map(range, array.shape))
    widths = [
        (span[part].start, len(span) - span[part].stop)
        for span, part in zip(spans, parts, strict=True)
    ]
    inside = np.pad(np.ones(array[key].shape, bool), widths)
    return np.where(inside, np.pad(np.broadcast_to(value, array[key].shape), widths), array)


def less(array, key, value):
    if type(array).__module__[0] == "j":
        return put(array, key, array[key] - value)
    array[key] -= value
    return array


def random_fields(np, count, *shape):
    generator = numpy.random.default_rng(0)
    return [np.array(generator.random(shape)) for _ in range(count)]


INNER = (slice(1, -1),) * 2
AT = numpy.s_


def jacobi(np, n):
    def step(u):
        return [put(u, INNER, (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4)]

    return random_fields(np, 1, n, n), step


def heat(np, n):
    def step(u):
        c = u[1:-1, 1:-1, 1:-1]
        around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        around = around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2]
        return [put(u, AT[1:-1, 1:-1, 1:-1], c + 0.1 * (around - 6 * c))]

    return random_fields(np, 1, n, n, n), step


def maxwell(np, n):
    def step(ex, ey, hz):
        ey = less(ey, AT[1:], 0.5 * (hz[1:] - hz[:-1]))
        ex = less(ex, AT[:, 1:], 0.5 * (hz[:, 1:] - hz[:, :-1]))
        curl = ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1]
        return ex, ey, less(hz, AT[:-1, :-1], 0.7 * curl)

    return random_fields(np, 3, n, n), step


def advanced(w, u, v, gradient, dt, dx):
    """One component of the momentum equation."""
    c, east, west, north, south = w[INNER], w[1:-1, 2:], w[1:-1, :-2], w[2:, 1:-1], w[:-2, 1:-1]
    return (
        c
        - u[INNER] * dt / dx * (c - west)
        - v[INNER] * dt / dx * (c - south)
        - dt / (2 * dx) * gradient
        + 0.1 * (dt / dx**2 * (east - 2 * c + west) + dt / dx**2 * (north - 2 * c + south))
    )


def momentum(np, n):
    def step(u, v, p):
        return put(u, INNER, advanced(u, u, v, p[1:-1, 2:] - p[1:-1, :-2], 1e-5, 0.3)), v, p

    return random_fields(np, 3, n, n), step


def finite_volumes(np, n):
    """Euler's equations, with limited slopes, a half step, and Rusanov's flux."""
    gamma, dx = 5 / 3, 1 / n

    def slope(f, axis):
        ahead, behind = np.roll(f, -1, axis) - f, f - np.roll(f, 1, axis)
        central = (ahead + behind) / 2
        guarded = central + 1e-8 * (central == 0)
        limit = np.minimum(ahead / guarded, behind / guarded)
        return np.maximum(0.0, np.minimum(1.0, limit)) * central / dx

    def flux(left, right):
        sides = []
        for rho, normal, along, p in (left, right):
            energy = p / (gamma - 1) + 0.5 * rho * (normal**2 + along**2)
            state = (rho, rho * normal, rho * along, energy)
            flow = (state[1], state[1] * normal + p, state[2] * normal, (energy + p) * normal)
            sides.append((state, flow, np.sqrt(gamma * p / rho) + np.abs(normal)))
        (a, fa, ca), (b, fb, cb) = sides
        speed = np.maximum(ca, cb)
        return [0.5 * (fa[k] + fb[k]) - speed * 0.5 * (b[k] - a[k]) for k in range(4)]

    def step(*state):
        rho, vx, vy = state[0], state[1] / state[0], state[2] / state[0]
        p = (state[3] - 0.5 * rho * (vx**2 + vy**2)) * (gamma - 1)
        dt = 0.4 * np.min(dx / (np.sqrt(gamma * p / rho) + np.sqrt(vx**2 + vy**2)))
        fields = (rho, vx, vy, p)
        x, y = ([slope(f, axis) for f in fields] for axis in (0, 1))
        rates = (
            vx * x[0] + rho * x[1] + vy * y[0] + rho * y[2],
            vx * x[1] + vy * y[1] + x[3] / rho,
            vx * x[2] + vy * y[2] + y[3] / rho,
            gamma * p * (x[1] + y[2]) + vx * x[3] + vy * y[3],
        )
        half = [f - 0.5 * dt * rate for f, rate in zip(fields, rates, strict=True)]
        state = list(state)
        for axis, slopes, order in ((0, x, (0, 1, 2, 3)), (1, y, (0, 2, 1, 3))):
            left = [half[k] + slopes[k] * dx / 2 for k in order]
            right = [np.roll(half[k] - slopes[k] * dx / 2, -1, axis) for k in order]
            for k, f in zip(order, flux(left, right), strict=True):
                state[k] = state[k] - dt / dx * (f - np.roll(f, 1, axis))
        return state

    rho, mx, my, energy = random_fields(np, 4, n, n)
    return [1 + rho / 10, mx / 10, my / 10, 3 + energy / 10], step


def lattice_boltzmann(np, n):
    speeds = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)]
    weights = [(4 / 9, 1 / 9, 1 / 36)[x * x + y * y] for x, y in speeds]
    cx, cy = (np.array(numpy.array(speeds, float)[:, k, None, None]) for k in (0, 1))

    def step(f):
        for k, speed in enumerate(speeds):
            f = put(f, k, np.roll(f[k], speed, (0, 1)))
        rho = f.sum(0)
        ux, uy = (f * cx).sum(0) / rho, (f * cy).sum(0) / rho
        calm, square = np.zeros_like(f), ux**2 + uy**2
        for k, (x, y) in enumerate(speeds):
            along = x * ux + y * uy
            calm = put(calm, k, rho * weights[k] * (1 + 3 * along + 4.5 * along**2 - 1.5 * square))
        f += (calm - f) / 0.6
        return [f]

    return [1 + random_fields(np, 1, 9, n, n)[0] / 100], step


def cavity(np, n):
    dt, dx = 1e-3, 0.3

    def step(u, v, p):
        ux, uy = (u[1:-1, 2:] - u[1:-1, :-2]) / (2 * dx), (u[2:, 1:-1] - u[:-2, 1:-1]) / (2 * dx)
        vx, vy = (v[1:-1, 2:] - v[1:-1, :-2]) / (2 * dx), (v[2:, 1:-1] - v[:-2, 1:-1]) / (2 * dx)
        b = put(np.zeros_like(p), INNER, (ux + vy) / dt - ux**2 - 2 * uy * vx - vy**2)
        for _ in range(10):
            old = p.copy()
            around = old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1]
            p = put(p, INNER, around / 4 - dx**2 / 4 * b[INNER])
            p = put(put(p, AT[:, -1], p[:, -2]), 0, p[1])
            p = put(put(p, AT[:, 0], p[:, 1]), -1, 0)
        un, vn = u.copy(), v.copy()
        u = put(u, INNER, advanced(un, un, vn, p[1:-1, 2:] - p[1:-1, :-2], dt, dx))
        v = put(v, INNER, advanced(vn, un, vn, p[2:, 1:-1] - p[:-2, 1:-1], dt, dx))
        for wall in (0, AT[:, 0], AT[:, -1], -1):
            u, v = put(u, wall, wall == -1), put(v, wall, 0)
        return u, v, p

    return random_fields(np, 3, n, n), step


def neighbours(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]


def multigrid(np, n):
    def smoothed(u, f):
        for _ in range(2):
            u = put(u, INNER, 0.2 * u[INNER] + 0.2 * (neighbours(u) + f[INNER]))
        return u

    def cycle(u, f):
        u = smoothed(u, f)
        if len(u) > 3:
            r = put(np.zeros_like(u), INNER, f[INNER] + neighbours(u) - 4 * u[INNER])
            coarse = np.zeros((len(u) // 2 + 1,) * 2)
            around = r[1:-2:2, 2:-1:2] + r[3::2, 2:-1:2] + r[2:-1:2, 1:-2:2] + r[2:-1:2, 3::2]
            coarse = put(coarse, INNER, 2 * r[2:-1:2, 2:-1:2] + around / 2)
            e = cycle(np.zeros_like(coarse), coarse)
            u = less(u, AT[::2, ::2], -e)
            u = less(u, AT[1::2, ::2], -0.5 * (e[1:] + e[:-1]))
            u = less(u, AT[::2, 1::2], -0.5 * (e[:, 1:] + e[:, :-1]))
            u = less(u, AT[1::2, 1::2], -0.25 * (e[1:, 1:] + e[1:, :-1] + e[:-1, 1:] + e[:-1, :-1]))
        return smoothed(u, f)

    return random_fields(np, 2, n + 1, n + 1), lambda u, f: (cycle(u, f), f)


def option_prices(np, n):
    def normal(d):
        k = 1 / (1 + 0.2316419 * np.abs(d))
        series = 0.31938153 + k * (
            -0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))
        )
        tail = 0.3989422804014327 * np.exp(-0.5 * d * d) * k * series
        return np.where(d > 0, 1 - tail, tail)

    def step(price, strike, years, total):
        root = np.sqrt(years)
        d = (np.log(price / strike) + 0.065 * years) / (0.3 * root)
        call = price * normal(d) - strike * np.exp(-0.02 * years) * normal(d - 0.3 * root)
        return price * 1.001, strike * 1.001, years * 1.001, total + call

    return [1 + field for field in random_fields(np, 4, n * n)], step


def conjugate_gradients(np, n):
    def step(x, r, p):
        before = np.sum(r * r)
        q = put(np.zeros_like(p), INNER, 4 * p[INNER] - neighbours(p))
        alpha = before / np.sum(p * q)
        x += alpha * p
        r -= alpha * q
        return x, r, r + np.sum(r * r) / before * p

    x, r = random_fields(np, 2, n, n)
    r = put(np.zeros_like(r), INNER, r[INNER])
    return [x, r, r.copy()], step


KERNELS = [jacobi, heat, maxwell, momentum]
PROGRAMS = [
    finite_volumes,
    lattice_boltzmann,
    cavity,
    multigrid,
    option_prices,
    conjugate_gradients,
]
