"""What every solver, every distribution and every cost must do."""

import itertools
import pickle
from contextlib import closing

import cloudpickle
import numpy as np
import pytest
import scipy.stats
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import monge_dist
from monge_dist import Cost, Distribution, MongeError, Problem, ShardDistribution, Validator
from monge_dist.config.specs import COSTS
from monge_dist.data.batches import transfer
from monge_dist.data.shard_writer import writing_shard_set
from monge_dist.data.storage import Location
from monge_dist.data.stream import BatchShare
from tests.support import BARE, bend, error, normal

MEAN, SPREAD = np.array([3.0, -1.0]), np.array([2.0, 0.5])
SOLVERS = {
    "saddle": {"objective": "saddle"},
    "two_way": {"objective": "two_way"},
    "monotone": {"map.kind": "cmgn", "map.lr": 0.03},
    "likelihood": {"objective": "likelihood", "components": 6},
}


def write_shards(folder, texts, images):
    with writing_shard_set(Location.of(folder), clip=None) as writer:
        writer.add("text", {"text": texts.astype(np.float32)})
        writer.add("image", {"image": images.astype(np.float32)})
    return str(folder)


class Computed(Dataset):
    """Sorted by its first coordinate, and far too long to hold."""

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        shares = [(index + 0.5) / len(self), index * 2654435761 % 1000003 / 1000003 + 1e-7]
        return MEAN + SPREAD * scipy.special.ndtri(shares), "a label"


class Endless(IterableDataset):
    def __iter__(self):
        return (torch.tensor(MEAN + SPREAD * normal(100, 2, seed)) for seed in itertools.count())


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """Of one Gaussian. The finite ones are sorted, which must not matter."""
    folder, rows = tmp_path_factory.mktemp("kinds"), MEAN + SPREAD * normal(6000, 2)
    rows = rows[rows[:, 0].argsort()]
    np.save(folder / "rows.npy", rows)
    low, high = rows[:3000], rows[3000:]
    halves = [write_shards(folder / name, half, half) for name, half in (("low", low), ("high", high[::3]))]
    return {
        "array": lambda: rows,
        "file": lambda: folder / "rows.npy",
        "memmap": lambda: np.load(folder / "rows.npy", mmap_mode="r"),
        "dataset": lambda: TensorDataset(torch.tensor(rows), torch.arange(6000)),
        "long dataset": Computed,
        "loader": lambda: DataLoader(TensorDataset(torch.tensor(rows)), batch_size=64),
        "generator": lambda: (list(row) for row in rows),
        "endless": Endless,
        "function": lambda: lambda count: MEAN + SPREAD * np.random.standard_normal((count, 2)),
        "torch sampler": lambda: torch.distributions.Normal(torch.tensor(MEAN), torch.tensor(SPREAD)),
        "scipy sampler": lambda: scipy.stats.multivariate_normal(MEAN, np.diag(SPREAD**2)),
        "shards": lambda: write_shards(tmp_path_factory.mktemp("shards"), rows, rows),
        "mixed shards": lambda: ShardDistribution(halves, "text", weights=[1, 1]),
    }


KINDS = "array,file,memmap,dataset,long dataset,loader,generator,endless,function,torch sampler,scipy sampler,shards"


@pytest.fixture(params=[*KINDS.split(","), "mixed shards"])
def side(request, kinds, monkeypatch):
    monkeypatch.setattr("monge_dist.data.tables.items._ENDLESS_ROWS", 20_000)
    monkeypatch.setattr("monge_dist.distributions.base.Distribution.moment_rows", 20_000)
    if request.param in ("memmap", "generator"):
        monkeypatch.setattr("monge_dist.data.tables.spilling._MOST_BYTES_IN_MEMORY", 0)
        monkeypatch.setattr("monge_dist.data.tables.table._CHUNK_VALUES", 1024)
    found = Distribution.of(kinds[request.param]())
    assert getattr(found, "is_on_disk", False) == (request.param in ("memmap", "generator"))
    return found


def batches(stream, count):
    pieces = [piece for _ in range(count) for piece in stream.draw()]
    return torch.stack(list(map(stream.finish, transfer(pieces, torch.device("cpu")))))


def test_a_distribution_gives_its_law_in_moments_batches_and_held_out_rows(side):
    moments = side.moments()
    drawn = torch.stack(list(itertools.islice(side.batches(256), 20)))
    assert (side.dim, drawn.shape) == (2, (20, 256, 2))
    for points in (drawn.flatten(0, 1), side.points(side.held_out()), side.sample(2000)):
        np.testing.assert_allclose((points.mean(dim=0).numpy() - MEAN) / SPREAD, 0, atol=0.15)
        np.testing.assert_allclose(points.std(dim=0), SPREAD, rtol=0.1)
    np.testing.assert_allclose((moments.mean.numpy() - MEAN) / SPREAD, 0, atol=0.06)
    np.testing.assert_allclose(moments.deviations, SPREAD, rtol=0.05)
    assert drawn[..., 0].std(dim=1).min() > 0.7 * SPREAD[0]  # each batch is a sample of the whole
    if not isinstance(side, ShardDistribution):
        assert not set(drawn[..., 0].flatten().tolist()[:300]) & set(side.points(side.held_out())[:300, 0].tolist())


def test_a_distribution_resumes_and_is_the_same_on_any_ranks(side):
    with closing(side.stream(BatchShare(10))) as stream:
        batches(stream, 3)
        state, expected = stream.state_dict(), batches(stream, 4)
    shares = []
    for rank in range(3):
        own = pickle.loads(cloudpickle.dumps(side))  # as the launcher sends it
        with closing(own.stream(BatchShare(10, rank, 3))) as stream:
            stream.load_state_dict(state)
            shares.append(batches(stream, 4))
    assert torch.equal(torch.cat(shares, dim=1), expected)
    assert own.checksum() == side.checksum()


def test_every_solver_runs_on_it(side):
    target = Distribution.of(normal(3000, 2), "target")
    for settings in SOLVERS.values():
        short = settings | {"train.steps": 2, "components": 1, "optimizer.kind": "adamw"}
        problem = Problem(side, target)
        solver = monge_dist.solver_for(short.get("objective", "saddle"), short.get("map.kind", "skip"))
        kind = "cmgn" if solver is monge_dist.LikelihoodSolver else short.get("map.kind", "skip")
        solver = solver(problem, monge_dist.SolverSettings(map={"kind": kind, "width": 8}), noise=(0.1, 0.1))
        task = solver.task(Validator(problem), BatchShare(32), torch.device("cpu"))
        for phase in task.phases:
            (piece,) = phase.draw()
            losses = phase.loss(tuple(transfer(piece, torch.device("cpu"))))["loss"]
            assert losses.shape == (32,)
            assert torch.autograd.grad(losses.mean(), list(task.networks[phase.network].parameters()))[0].any()
        for stream in task.streams.values():
            stream.close()


@pytest.fixture(scope="module", params=SOLVERS)
def solved(request, tmp_path_factory):
    """From a shard set onto a sampler."""
    rows = normal(8000, 2)
    source = write_shards(tmp_path_factory.mktemp("source"), rows, rows)
    problem = Problem(source, lambda count: bend(np.random.standard_normal((count, 2))))
    settings = BARE | SOLVERS[request.param] | {"train.steps": 250}
    return request.param, problem, monge_dist.fit(problem, settings=settings)


@pytest.mark.xdist_group("solvers")
class TestEverySolver:
    x = normal(4000, 2, 5)

    def test_learns_a_map_that_its_start_cannot(self, solved):
        assert error(solved[2], self.x, bend(self.x)) < 1.5

    def test_saves_all_that_it_has(self, solved, tmp_path):
        transport = solved[2]
        transport.save(tmp_path / "map.safetensors")
        again = monge_dist.load(tmp_path / "map.safetensors")
        assert torch.equal(again(self.x), transport(self.x))
        assert (again.report, repr(again)) == (transport.report, repr(transport))
        assert solved[0] == "likelihood" or torch.equal(again.potential(self.x), transport.potential(self.x))

    def test_inverts_or_says_why_not(self, solved):
        name, _, transport = solved
        if name == "saddle":
            with pytest.raises(MongeError, match="no inverse"):
                transport.inverse(self.x)
        else:
            assert error(transport.inverse, transport(self.x), self.x) < 0.01
            assert error(transport.inverse, bend(self.x), self.x) < 3

    def test_has_the_true_potential_or_says_why_not(self, solved):
        """∇f(T(x)) = T(x) − x."""
        name, _, transport = solved
        y = torch.tensor(bend(self.x), requires_grad=True)
        if name == "likelihood":
            with pytest.raises(MongeError, match="no potential"):
                transport.potential(y)
        else:
            (slopes,) = torch.autograd.grad(transport.potential(y).sum(), y)
            assert error(lambda y: y.detach() - slopes, y, self.x) < 3

    def test_is_scored_above_the_linear_map_by_the_validator(self, solved):
        _, problem, transport = solved
        linear = torch.tensor(bend(self.x).std(axis=0)).float()
        ours, other = (Validator(problem).score(candidate) for candidate in (transport, lambda x: x * linear))
        assert ours["transport_cost"] == pytest.approx(transport.report["transport_cost"], rel=1e-4)
        assert ours["mismatch"] < other["mismatch"] / 3

    def test_goes_on_from_its_own_map(self, solved):
        name, problem, transport = solved
        tuned = monge_dist.fit(
            problem, init=transport, settings=BARE | SOLVERS[name] | {"train.steps": 2, "map.lr": 1e-6}
        )
        assert error(tuned, self.x, transport(self.x)) < 1e-3


@pytest.mark.parametrize("name", COSTS)
def test_a_cost_has_its_pairwise_form_and_its_geodesics(name):
    cost, (x, y) = Cost.of(name, p=1.5, known=[0]), torch.randn(2, 7, 3, dtype=torch.float64)
    matrix = cost.pairwise(x, y[:5])
    assert matrix.shape == (7, 5)
    torch.testing.assert_close(matrix[6], cost(x[[6] * 5], y[:5]))
    assert (cost.geodesics is None) == (name in ("inverse_square", "masked"))
    if cost.geodesics:
        distance = Cost.of("geodesic") if cost.on_sphere else lambda a, b: (a - b).norm(dim=1)
        torch.testing.assert_close([cost.geodesics(x, y, 0), cost.geodesics(x, y, 1)], [x, y])
        point = cost.geodesics(x, y, 0.25)
        torch.testing.assert_close([4 * distance(x, point), distance(point, y) / 0.75], [distance(x, y)] * 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([]), "is empty"),
        (iter([[1, 2]] * 30 + [[1, 2, 3]]), "rows of 2 numbers and of 3"),
        (iter([{"x": [1, 2], "y": 0}]), "dicts of x, y"),
        (iter(["text"]), "rows of real numbers"),
        (([n, n % 7 / 3] for n in itertools.count(0.5)), "later rows differ from the first"),
        (lambda count: np.full((count, 2), np.nan), "NaN or infinite"),
        (lambda count: np.zeros((3, 2)), r"shape \(3, 2\), where \(16, 2\)"),
        (lambda: None, "failed to give its rows: TypeError"),
        (object(), "only real numbers"),
    ],
)
def test_what_is_no_distribution_is_refused(data, message, monkeypatch):
    monkeypatch.setattr("monge_dist.data.tables.items._ENDLESS_ROWS", 20_000)
    with pytest.raises(MongeError, match=message):
        Distribution.of(data)
