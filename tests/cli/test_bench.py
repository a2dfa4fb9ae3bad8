from foxfire_server.demo import MODEL


def test_latency(foxfire):
    (result,) = foxfire("bench", MODEL, "--runs", 7, "--threads", 1, "--json").json
    assert result["runs"] == 7
    assert list(result["threads"].values()) == [1]
    assert 0 < result["min_ms"] <= result["median_ms"] <= result["p99_ms"]


def test_profile_names_the_nodes_of_each_step(foxfire, backend):
    arguments = ["bench", MODEL, "--runs", 4, "--shape", "batch=8", "--profile", "--device", backend]
    (result,) = foxfire(*arguments, "--json").json
    nodes = " ".join(step["nodes"] for step in result["steps"])
    assert all(name in nodes for name in ("/conv1/Conv", "/relu1/Relu", "/conv2/Conv", "/dense/Gemm"))
    times = [each["ms"] for each in result["operators"]]
    assert times == sorted(times, reverse=True) and times[0] > 0
    assert "/conv2/Conv" in foxfire(*arguments).stdout
