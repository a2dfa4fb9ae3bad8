"""Calls a server with KServe's clients and prints what came back. They cannot share a process with tritonclient."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput


def requests():
    tensors = {"FP32": np.float32([1.5, 4]), "INT64": np.int64([-7]), "BYTES": np.array([b"fox", "ž".encode()], object)}
    for binary in (False, True):
        inputs = [InferInput(name, list(array.shape), name) for name, array in tensors.items()]
        for each in inputs:
            each.set_data_from_numpy(tensors[each.name], binary_data=binary)
        outputs = [RequestedOutput(f"{name}_out") for name in tensors]
        yield InferRequest("identities", inputs, request_id="mine", request_outputs=outputs)


def summary(response):
    wanted = {
        name: response.get_output_by_name(f"{name}_out").as_numpy().tolist() for name in ("FP32", "INT64", "BYTES")
    }
    return {"id": response.id, **wanted}


async def call(client, *url, **route):
    async with client:
        probes = [
            await client.is_server_live(*url),
            await client.is_server_ready(*url),
            await client.is_model_ready(*url, "identities"),
            await client.is_model_ready(*url, "broken"),
        ]
        return {"probes": probes, "answers": [summary(await client.infer(*url, each, **route)) for each in requests()]}


async def main(grpc, http):
    rest = InferenceRESTClient(RESTConfig(protocol="v2"))
    results = [await call(InferenceGRPCClient(grpc)), await call(rest, f"http://{http}", model_name="identities")]
    print(json.dumps(results, default=bytes.decode))


asyncio.run(main(*sys.argv[1:]))
