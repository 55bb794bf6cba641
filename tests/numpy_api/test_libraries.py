"""Other libraries, and the rest of Dunnage, take our arrays as they are."""

import io

import numpy as np
import pytest
from like_numpy import assert_same

import dunnage as dn

VALUES = np.random.default_rng(0).normal(size=(30, 40))


def test_matplotlib_draws_the_same_picture(xp):
    figures = pytest.importorskip("matplotlib.figure")

    def picture(module):
        figure, a = figures.Figure(dpi=40), module.array(VALUES) * 2
        x, y = module.meshgrid(module.arange(40.0), module.arange(30.0))
        axes = figure.subplots(2, 3).flat
        figure.colorbar(axes[0].imshow(a))
        axes[1].contourf(x, y, a)
        axes[1].quiver(x[::5, ::5], y[::5, ::5], a[::5, ::5], -a[::5, ::5])
        axes[2].plot(x[0], a.T)
        axes[2].errorbar(x[0], a[0], abs(a[1]))
        axes[3].scatter(a[0], a[1], c=a[2])
        axes[4].hist(a[:, :2])
        axes[3].boxplot(a[:, :3])
        axes[5].pcolormesh(x, y, a)
        axes[5].streamplot(x, y, y, -x, density=0.2)
        figure.add_subplot(projection="3d").plot_surface(x[:9], y[:9], a[:9], cmap="gray")
        figure.savefig(output := io.BytesIO(), format="raw")
        return output.getvalue()

    assert picture(xp) == picture(np)


def test_scipy_gives_the_same_results(xp):
    scipy = pytest.importorskip("scipy")

    def results(module):
        a = module.array(VALUES) + 1
        sparse = scipy.sparse.csr_array(a[:, :30] + 9 * module.eye(30))
        return [
            scipy.linalg.solve(a[:, :30], a[:, 0]),
            scipy.fft.dctn(a),
            scipy.ndimage.gaussian_filter(a, 2),
            scipy.special.erf(a),
            scipy.signal.convolve2d(a, a[:3, :3]),
            scipy.interpolate.CubicSpline(module.arange(40), a[0])(a[1]),
            scipy.integrate.solve_ivp(lambda t, y: -module.sin(y) * a[1], (0, 1), a[0]).y,
            scipy.optimize.minimize(lambda x: module.sum((x - a[0, :3]) ** 2), module.zeros(3)).x,
            scipy.stats.norm.rvs(size=300, random_state=module.random.default_rng(1)),
            scipy.sparse.linalg.spsolve(sparse, a[:, 0]),
            scipy.optimize.minimize(
                lambda x: x @ x, a[0, :2], jac=lambda x: x * module.full(2, 2), method="L-BFGS-B"
            ).x,
            sparse @ a,
            a.T @ sparse,
        ]

    for ours, theirs in zip(results(xp), results(np), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-6, 1e-9)


def test_scipy_works_in_the_memory_of_a_host_array(large, device):
    scipy = pytest.importorskip("scipy")
    a, output = large.array(VALUES) + 0, large.zeros(VALUES.shape)
    if device != "cpu":
        with pytest.raises(ValueError, match="read-only"):
            scipy.ndimage.gaussian_filter(a, 1, output=output)
        return
    scipy.ndimage.gaussian_filter(a, 1, output=output)
    assert_same(output * 1, scipy.ndimage.gaussian_filter(VALUES, 1))
    sections = scipy.signal.butter(2, 0.3, output="sos")
    assert_same(
        scipy.signal.sosfilt(large.array(sections), a), scipy.signal.sosfilt(sections, VALUES)
    )


def test_a_routine_of_f2pys_writes_into_the_array(xp):
    blas = pytest.importorskip("scipy.linalg.blas")

    def result(module):
        names = {"blas": blas, "scale": blas.dscal, "y": module.array(VALUES[0]) + 1}
        exec("before = y * 1; blas.daxpy(y * y, y)", names)
        exec("def step():\n    scale(3, y[1:])\nstep()", names)
        return names["y"], names["before"]

    assert_same(result(xp), result(np))


def test_pillow_makes_the_same_image(xp):
    image = pytest.importorskip("PIL.Image")
    pixels = (abs(VALUES) * 50).astype("u1")
    assert image.fromarray(xp.array(pixels).T).tobytes() == image.fromarray(pixels.T).tobytes()


@pytest.mark.filterwarnings("ignore:Treating an array-like")
def test_pandas_gives_the_same_results(xp):
    pandas = pytest.importorskip("pandas")

    def results(module):
        a = module.array(VALUES) * 2
        frame, series = pandas.DataFrame(a), pandas.Series(a[0])
        frame["sum"] = a[:, 0] + a[:, 1]
        frame.iloc[0, 0] = series[1] = 5
        columns = pandas.DataFrame({"x": a[0], "y": a[1] > 0})
        return [
            frame[a[:, 0] > 0],
            frame.loc[a[:, 1] > 0],
            series[a[1] > 0],
            series.iloc[module.argsort(a[2])],
            a[2] + series,
            module.exp(series),
            series * a[3],
            columns.groupby("y").mean(),
        ]

    for ours, theirs in zip(results(xp), results(np), strict=True):
        assert ours.equals(theirs)


def test_h5py_and_zarr_are_written_and_read(xp, device, tmp_path, monkeypatch):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    monkeypatch.setattr("dunnage.sharded.stores.sliced._SLAB_BYTES", 2000)
    a = xp.array(VALUES) * 2
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["whole"] = a
        file["whole"][0] = a[1]
        assert_same(file["whole"][:2], VALUES[[1, 1]] * 2)
        chunked = file.create_dataset("chunked", a.shape, "f8", chunks=(7, 9))
        for target in (chunked, zarr.zeros(a.shape, chunks=(7, 9), dtype="f8")):
            with dn.profile() as profile:
                xp.store(a, target)
                back = xp.array(target)
            assert_same([target[...], back], [VALUES * 2] * 2)
            assert (profile.gathers, back.device) == (0, device)
        with pytest.raises(ValueError, match="shape"):
            xp.store(a.T, chunked)
        with pytest.raises(TypeError, match="astype"):
            xp.store(a * 1j, chunked)


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T, lambda a: a[::2, 1:]])
def test_save_writes_numpys_file(xp, view, tmp_path):
    with dn.profile() as profile:
        xp.save(tmp_path / "ours", view(xp.array(VALUES) + 1))
        back = xp.load(tmp_path / "ours.npy")
    np.save(tmp_path / "theirs", view(VALUES + 1))
    assert (tmp_path / "ours.npy").read_bytes() == (tmp_path / "theirs.npy").read_bytes()
    assert_same(back, np.load(tmp_path / "theirs.npy"))
    assert profile.gathers == 0


def test_pytorch_shares_memory_both_ways(xp, device):
    torch = pytest.importorskip("torch")
    if device.startswith("sim"):
        pytest.skip("PyTorch has no simulated GPU")
    a = xp.array(VALUES) * 2
    tensor = torch.from_dlpack(a)
    back = xp.from_dlpack(tensor[1:])
    tensor += 1
    back *= 3
    expected = VALUES * 2 + 1
    expected[1:] *= 3
    assert_same([a, tensor.cpu().numpy()], [expected] * 2)


def test_pack_and_unpack_take_them(xp):
    a, b = xp.array(VALUES) * 2, xp.zeros((30, 40))
    before = b + 1
    dn.unpack(dn.pack(a[:, 3], a[::2]), b[:, 0], b[1::2])
    expected = np.zeros((30, 40))
    expected[:, 0], expected[1::2] = VALUES[:, 3] * 2, VALUES[::2] * 2
    assert_same([b + 0, before], [expected, np.ones((30, 40))])


@pytest.mark.parametrize("planned", [False, True])
def test_a_halo_exchange_goes_between_fused_steps(xp, planned):
    u, expected = xp.pad(xp.array(VALUES), 1), VALUES
    with dn.Halo.split((30, 40), 1, periodic=True) as halo:
        exchange = halo.plan(u).run if planned else lambda: halo.exchange(u)
        for _ in range(3):
            exchange()
            u[1:-1, 1:-1] = u[2:, 1:-1] + u[1:-1, :-2]
            expected = np.roll(expected, -1, 0) + np.roll(expected, 1, 1)
        assert_same(u[1:-1, 1:-1], expected, layout=False)
        padded = halo.pad(u[1:-1, 1:-1] * 2)
    assert type(padded) is xp.ndarray
    with dn.profile() as profile:
        padded *= 4
        padded /= 4
    assert profile.kernels == 1
    assert_same(padded, np.pad(expected * 2, 1, "wrap"))


def test_a_route_takes_them(xp):
    rows = xp.array(VALUES) + 1
    with dn.Route.to_ranks(xp.zeros(30, int)) as route:
        assert_same(route.forward(rows) * 2, (VALUES + 1) * 2)
