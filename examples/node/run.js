// Checks, loads and runs a model on a Foxfire server, knowing nothing but onnxifi.proto.
//
//   node run.js HOST:PORT MODEL.onnx INPUTS.json
//
// INPUTS.json maps each input's name to {"shape": [...], "data": [...]}. The outputs are printed in the same form.

import { createReadStream } from "node:fs";
import { readFile } from "node:fs/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const PROTO = fileURLToPath(new URL("../../proto/foxfire_proto/onnxifi.proto", import.meta.url));
const ARRAYS = {
  DATA_TYPE_FLOAT32: Float32Array,
  DATA_TYPE_FLOAT64: Float64Array,
  DATA_TYPE_INT8: Int8Array,
  DATA_TYPE_UINT8: Uint8Array,
  DATA_TYPE_INT32: Int32Array,
  DATA_TYPE_INT64: BigInt64Array,
  DATA_TYPE_BOOL: Uint8Array,
};

function arrayOf(dataType) {
  if (!(dataType in ARRAYS)) throw new Error(`this example does not handle ${dataType}`);
  return ARRAYS[dataType];
}

function encode(dataType, { shape, data }) {
  const array = arrayOf(dataType).from(data, dataType === "DATA_TYPE_INT64" ? BigInt : Number);
  return { tensor: { dataType, shape, data: Buffer.from(array.buffer) } };
}

function decode({ tensor }) {
  const Elements = arrayOf(tensor?.dataType);
  // The copy starts at offset 0, as a typed array needs.
  return { shape: tensor.shape, data: Array.from(new Elements(new Uint8Array(tensor.data).buffer), Number) };
}

// A model travels in chunks, so that no message is large.
function upload(client, method, path) {
  return new Promise((resolve, reject) => {
    const call = client[method]((error, response) => (error ? reject(error) : resolve(response)));
    const parts = createReadStream(path, { highWaterMark: 1 << 20 }).map((model) => ({ model }));
    parts.on("error", (error) => {
      reject(error);
      call.cancel();
    });
    parts.pipe(call);
  });
}

async function infer(client, modelPath, given) {
  const call = (method, request) => promisify(client[method]).call(client, request);

  const report = await upload(client, "GetBackendCompatibility", modelPath);
  for (const node of report.nodes) console.error(node.name, node.opType, node.support, node.device ?? node.reason);
  if (!["STATUS_SUCCESS", "STATUS_FALLBACK"].includes(report.status)) throw new Error(report.message);

  const { graph, inputs: specs } = await upload(client, "InitGraph", modelPath);
  try {
    const inputs = Object.entries(given).map(([name, tensor]) => {
      const dataType = specs.find((spec) => spec.name === name)?.type.dataType ?? "DATA_TYPE_FLOAT32";
      return { name, value: encode(dataType, tensor) };
    });
    // `Run` would do the rest in one round trip. With an event, the caller is free until it waits.
    const event = await call("SetIOAndRun", { graph, inputs });
    let result;
    while (!result) ({ result } = await call("WaitEvent", { event: event.handle }));
    await call("ReleaseEvent", event);
    if (result.status !== "STATUS_SUCCESS") throw new Error(result.message);
    return Object.fromEntries(result.outputs.map(({ name, value }) => [name, decode(value)]));
  } finally {
    await call("ReleaseGraph", { handle: graph });
  }
}

const [address, modelPath, inputsPath] = process.argv.slice(2);
if (!inputsPath) {
  console.error("usage: node run.js HOST:PORT MODEL.onnx INPUTS.json");
  process.exit(2);
}
const definition = await protoLoader.load(PROTO, { enums: String, longs: Number, defaults: true, oneofs: true });
const { Onnxifi } = grpc.loadPackageDefinition(definition).foxfire.v1;
const client = new Onnxifi(address, grpc.credentials.createInsecure(), { "grpc.max_receive_message_length": -1 });
try {
  const given = JSON.parse(new TextDecoder().decode(await readFile(inputsPath)));
  console.log(JSON.stringify(await infer(client, modelPath, given)));
} catch (error) {
  const [status] = error.metadata?.get("foxfire-status-name") ?? [];
  console.error(`error: ${error.details ?? error.message}${status ? ` (${status})` : ""}`);
  process.exitCode = 1;
} finally {
  client.close();
}
