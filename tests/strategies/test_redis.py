"""The asynchronous strategy, against a real Redis."""

import shutil
import signal
import socket
import subprocess

import pytest
import redis
from launching import free_port, latest, metrics, saved_steps, start, wait_until
from toys import sabotage

PASSWORD = "s3cret-word"
ENDLESS = "train.steps=1000000"
SLOWLY = sabotage("dawdle", 1, 10**6)


class Redis:
    def __init__(self):
        assert shutil.which("redis-server"), "these tests need redis-server: apt install redis-server"
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", PASSWORD, "--save", ""]
        self.process = subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL)
        wait_until(self._listens)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def server(self, run_dir, *overrides, **options):
        return start(run_dir, "strategy.name=redis", f"strategy.url={self.url}", *overrides, **options)

    def worker(self, run_dir, *overrides, **options):
        return self.server(run_dir, "strategy.role=worker", *overrides, **options)


@pytest.fixture
def store():
    started = Redis()
    yield started
    started.stop()


def workers_heard(lines):
    return {key.split("/")[1] for line in lines for key in line if key.startswith("worker/")}


def test_workers_die_and_join_while_keys_stay_few_and_the_password_stays_secret(tmp_path, store):
    store.client.set("someone-elses", "key")
    server, first = store.server(tmp_path, ENDLESS, SLOWLY), store.worker(tmp_path, ENDLESS, SLOWLY)
    wait_until(lambda: metrics(tmp_path))
    first.signal(signal.SIGKILL)
    second = store.worker(tmp_path, ENDLESS, SLOWLY)
    wait_until(lambda: len(workers_heard(metrics(tmp_path))) == 2)

    ours = store.client.keys("gan_ddp:*")
    assert 4 <= len(ours) <= 5
    assert all(store.client.pttl(key) != -1 for key in ours)
    assert "another model" in store.worker(tmp_path, ENDLESS, SLOWLY, "model.args.norm=true").expect(2)

    server.signal(signal.SIGTERM)
    assert "Stopped and saved" in server.expect(0)
    second.expect(0)
    assert store.client.keys() == [b"someone-elses"]
    assert latest(tmp_path)["config"]["strategy"]["url"] == f"redis://127.0.0.1:{store.port}/0"
    assert PASSWORD not in server.output + first.output + second.output
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


def test_two_runs_share_a_redis(tmp_path, store):
    jobs = [store.server(tmp_path / name, f"run.seed={seed}", ranks=2) for seed, name in enumerate("ab")]
    for job, name in zip(jobs, "ab", strict=True):
        job.expect(0)
        assert len(workers_heard(metrics(tmp_path / name))) == 1
    assert "already finished" in store.server(tmp_path / "a", ranks=2).expect(0)


def test_stale_gradients_are_dropped_and_counted(tmp_path):
    options = ["strategy={name: redis, max_staleness: 0}", "train.steps=20", sabotage("dawdle", 1, 10**6, ranks=[1, 2])]
    start(tmp_path, *options, ranks=3).expect(0)
    assert metrics(tmp_path)[-1]["dropped_gradients"] > 0
    assert {line["staleness"] for line in metrics(tmp_path)} == {0}
    assert max(value for line in metrics(tmp_path) for key, value in line.items() if key.endswith("/staleness")) > 0


def test_a_non_finite_gradient_is_rejected_and_its_worker_named(tmp_path):
    job = start(tmp_path, "strategy.name=redis", "model.args.norm=true", sabotage("infinity", 3, ranks=[1]), ranks=2)
    output = job.expect(0)
    assert f"non-finite discriminator gradient from worker {socket.gethostname()}-{job.processes[1].pid}" in output
    assert metrics(tmp_path)[-1]["rejected_gradients"] == 1
    assert all(tensor.isfinite().all() for tensor in latest(tmp_path)["discriminator"].values())


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_redis_gives_a_clear_error_and_the_run_resumes(tmp_path, store, fault):
    job = store.server(tmp_path, ENDLESS, "train.timeout_seconds=8", sabotage("dawdle", 1, 10**6, ranks=[1]), ranks=2)
    wait_until(lambda: metrics(tmp_path))
    store.process.send_signal(fault)
    assert job.expect(1).count(f"Lost Redis at redis://127.0.0.1:{store.port}") == 2
    assert PASSWORD not in job.output
    (step,) = saved_steps(tmp_path)
    store.stop()
    store.start()
    assert f"from step {step}" in store.server(tmp_path, f"train.steps={step + 2}", ranks=2).expect(0)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_notices_a_lost_server_whose_keys_then_expire(tmp_path, store, fault):
    job = store.server(tmp_path, ENDLESS, "train.timeout_seconds=8", ranks=2)
    wait_until(lambda: metrics(tmp_path))
    job.signal(fault, [0])
    assert job.wait([1]) == [1]
    assert "is gone" in job.output
    wait_until(lambda: not store.client.keys())


def test_mistakes_in_reaching_redis_are_explained(tmp_path, store):
    def refusal(*overrides, **options):
        output = start(tmp_path, "strategy.name=redis", *overrides, **options).expect(2)
        assert "wrong-word" not in output
        return output

    assert "wants another password" in refusal(f"strategy.url=redis://:wrong-word@127.0.0.1:{store.port}")
    assert "Cannot reach Redis" in refusal(f"strategy.url=redis://127.0.0.1:{free_port()}?password=wrong-word")
    assert "must look like" in refusal("strategy.url=:wrong-word@127.0.0.1")
    assert "apt install redis-server" in refusal(ranks=2, environment={"PATH": tmp_path})
    bare = ["strategy.name=redis", f"strategy.url=redis://127.0.0.1:{store.port}"]
    start(tmp_path, *bare, ranks=2, environment={"GAN_DDP_REDIS_PASSWORD": PASSWORD}).expect(0)
