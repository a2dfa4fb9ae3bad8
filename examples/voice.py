"""A streaming voice detector. It hears 32 ms at a time, and Foxfire carries its state from each piece to the next.

    python examples/voice.py                               a toy detector, on a made-up recording
    python examples/voice.py silero_vad.onnx speech.wav    Silero's, on a 16 kHz mono WAV file of 16 bits

With --server HOST:PORT the model runs on a `foxfire serve`, which then keeps the state.
"""

import argparse
import itertools
import wave

import numpy as np
import onnx.parser

import foxfire
from foxfire_client import Client

RATE, PIECE, OVERLAP = 16000, 512, 64
CARRIED = [foxfire.Carried("state", "stateN", initial=np.zeros((2, 1, 128), np.float32))]

# It has Silero's inputs and outputs, but its state is only a fading sum of the loudness.
TOY = """
    <ir_version: 10, opset_import: ["": 18]>
    toy (float[1,576] input, float[2,1,128] state, int64 sr) => (float[1,1] output, float[2,1,128] stateN)
    <float kept = {0.75}, float gain = {200}, float quiet = {0.05}, int64[2] one_row = {1, 1}> {
        level = Abs(input)
        loudness = ReduceMean<keepdims = 0>(level)
        total = Add(state, loudness)
        stateN = Mul(total, kept)
        smoothed = ReduceMean(stateN)
        excess = Sub(smoothed, quiet)
        logit = Mul(excess, gain)
        probability = Sigmoid(logit)
        output = Reshape(probability, one_row)
    }
"""


def read_audio(path):
    if path is None:  # Three seconds, with a hum in the second.
        time = np.arange(3 * RATE) / RATE
        return (0.3 * np.sin(2 * np.pi * 200 * time) * (time // 1 == 1)).astype(np.float32)
    with wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise SystemExit(f"{path} must be 16 kHz, mono and 16 bits")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def pieces(audio):
    """Each begins with the end of the one before, as Silero's model expects."""
    padded = np.pad(audio, (OVERLAP, 0))
    for start in range(0, len(audio) - PIECE + 1, PIECE):
        yield {"input": padded[np.newaxis, start : start + OVERLAP + PIECE], "sr": np.array(RATE)}


def listen_here(model, audio):
    with foxfire.Session(model, carried=CARRIED) as session, session.open_sequence() as sequence:
        for piece in pieces(audio):
            yield sequence.run(["output"], piece)[0].item()


def listen_on_server(model, audio, address):
    with Client(address) as client, client.init_graph(model, carried=CARRIED) as graph, graph.init_sequence() as stream:
        for piece in pieces(audio):
            yield graph.run(piece, sequence=stream)["output"].item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("recording", nargs="?")
    parser.add_argument("--server")
    options = parser.parse_args()
    model, audio = options.model or onnx.parser.parse_model(TOY), read_audio(options.recording)
    probabilities = listen_on_server(model, audio, options.server) if options.server else listen_here(model, audio)
    for is_voice, run in itertools.groupby(enumerate(probabilities), key=lambda each: each[1] > 0.5):
        numbers = [number for number, _ in run]
        if is_voice:
            print(f"voice from {numbers[0] * PIECE / RATE:.1f} s to {(numbers[-1] + 1) * PIECE / RATE:.1f} s")


if __name__ == "__main__":
    main()
