from splitserve.bench import kernels_sparse


def test_a_sparse_and_a_dense_step_are_timed_at_16_times_the_top_k(capsys):
    kernels_sparse.main("cpu", quick=True)
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [(row[0], row[1], row[-1][-1]) for row in rows] == [
        (streams, "256", "x") for streams in ("1", "4", "16")
    ]
