"""Export a small BERT that takes packed ids and lengths, and run it where nestvmap is not imported.

It writes an ONNX model and an AOTInductor package. A second process runs both on new lengths, and
the results are compared with the loop's. It needs onnxscript, onnxruntime and a C++ compiler.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import nestvmap

SERVER = """
import sys, onnxruntime, torch, torch._inductor.codecache
ids, lengths = torch.load("request.pt")
session = onnxruntime.InferenceSession("encoder.onnx")
by_onnx = session.run(None, {"ids": ids.numpy(), "lengths": lengths.numpy()})[0]
by_package = torch._inductor.aoti_load_package("encoder.pt2")(ids, lengths)
assert "nestvmap" not in sys.modules
torch.save({"ONNX": torch.from_numpy(by_onnx), "AOTInductor": by_package}, "reply.pt")
"""


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
        config = transformers.BertConfig(vocab_size=100, num_hidden_layers=2, **sizes)
        self.bert = transformers.BertModel(config)

    def embed(self, ids):
        return self.bert(ids[None]).last_hidden_state[0].mean(0)

    def forward(self, ids, lengths):
        return nestvmap.vmap(self.embed)(nestvmap.Jagged.from_lengths(ids, lengths))


def request(*lengths):
    return torch.randint(100, (sum(lengths),)), torch.tensor(lengths)


def main():
    torch.manual_seed(0)
    encoder, free = Encoder().eval().requires_grad_(False), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(encoder, request(5, 2, 4), dynamic_shapes=(free, free))
    ids, lengths = request(3, 40, 17, 2, 9)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/encoder.pt2")
        # Last, as torch cannot decompose a program with data-dependent sizes again after this.
        torch.onnx.export(program, f=folder / "encoder.onnx", verbose=False)
        torch.save((ids, lengths), folder / "request.pt")
        subprocess.run([sys.executable, "-c", SERVER], cwd=folder, check=True)
        replies = torch.load(folder / "reply.pt")
    by_loop = torch.stack([encoder.embed(x) for x in ids.split(lengths.tolist())])
    for runtime, reply in replies.items():
        torch.testing.assert_close(reply, by_loop, rtol=1e-4, atol=1e-4)
        print(f"{runtime}: largest difference from the loop {(reply - by_loop).abs().max():.1e}")


if __name__ == "__main__":
    main()
