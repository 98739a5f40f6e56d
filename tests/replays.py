"""CUDA graphs that are replayed side by side, so that races between them show."""

import torch


def errors_on_two_streams(count_errors, problems):
    """Replays `count_errors(*problem, errors)` on a stream for each problem. Returns the counts."""
    runs = []
    for problem in problems:
        errors = torch.zeros((), device=problem[0].device)
        count_errors(*problem, errors)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            count_errors(*problem, errors)
        runs.append((graph, torch.cuda.Stream(), errors))
    torch.cuda.synchronize()
    for graph, stream, _ in runs * 20:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    return [errors.item() for *_, errors in runs]
