"""A test double of darknet that learns nothing, but reads, prints, saves and fails as it does.

$DOUBLE names a failure to simulate; $DOUBLE_DELAY is the duration of an iteration in seconds.
It is AlexeyAB's darknet, or hank-ai's if $DOUBLE_FORK is `hank-ai`.
"""

import os
import signal
import struct
import sys
import time

FAILURE = os.environ.get("DOUBLE", "")
IS_HANK_AI = os.environ.get("DOUBLE_FORK") == "hank-ai"


def read_options(path):
    with open(path) as file:
        return dict(reversed([line.replace(" ", "").strip().split("=", 1) for line in file if "=" in line]))


def exit_with_error(message):
    """darknet's error(): the location, perror(), and a backtrace. hank-ai's aborts."""
    if IS_HANK_AI:
        print(f"* Error location: data.cpp, read_boxes(), line #185\n* Error message:  {message}")
        print("backtrace (1 entries):\n1/1: darknet(_start+0x21) [0x55e0]", flush=True)
        signal.signal(signal.SIGABRT, signal.SIG_DFL)
        os.abort()
    print("Darknet error location: ./src/parser.c, parse_yolo(), line #457", file=sys.stderr)
    print(f"{message}: No such file or directory", file=sys.stderr)
    sys.exit("backtrace (2 entries)\n1/2: darknet(log_backtrace+0x38) [0x55d0]\n2/2: darknet(_start+0x21) [0x55e0]")


def print_version():
    if FAILURE == "cudnn_init":
        exit_with_error("cuDNN Error: CUDNN_STATUS_NOT_INITIALIZED")
    if FAILURE == "no_driver":
        print("darknet: error while loading shared libraries: libcuda.so.1: cannot open", file=sys.stderr)
        sys.exit(127)
    if FAILURE == "no_gpu":
        print(" CUDA Error: no CUDA-capable device is detected")
        sys.exit(1)
    if IS_HANK_AI or FAILURE == "hank_v2":
        print('Darknet V5 "Moonlit" \x1b[1;37mv5.1-104\x1b[0m' if IS_HANK_AI else "Darknet \x1b[1;37mv2.0-196\x1b[0m")
        print("Darknet is compiled to use the CPU." if FAILURE == "cpu" else "CUDA runtime version 12020 (v12.2)")
        return
    if FAILURE in ("cpu", "no_opencv"):
        print(" GPU isn't used ")
    elif FAILURE != "debian":
        print(" CUDA-version: 12020 (12020), cuDNN: 8.9.6, GPU count: 2  ", file=sys.stderr)
    if FAILURE != "debian":
        print(" OpenCV isn't used" if FAILURE == "no_opencv" else " OpenCV version: 4.6.0", file=sys.stderr)
    print("Not an option: version", file=sys.stderr)


def save_weights(path, weights, seen):
    print(f"Saving weights to {path}", file=sys.stderr, flush=True)
    with open(path, "wb") as file:
        file.write(weights[:12] + struct.pack("<Q", seen) + weights[20:100])
        file.flush()
        time.sleep(0.02)
        if FAILURE != "short_file":
            file.write(weights[100:])


def print_progress(iteration, max_batches, loss):
    if IS_HANK_AI:
        print(f"{iteration}: loss={loss}, avg loss={loss}, last=none, best=none, mAP=DISABLED, rate=0.01", flush=True)
        return
    print("v3 (iou loss, Normalizer: (iou: 0.07, obj: 1.00, cls: 1.00) Region 5 Avg (IOU: 0.2)", file=sys.stderr)
    print(f"Loaded: 0.000044 seconds\n\x1b[H\x1b[J{iteration}/{max_batches}: loss=1.3 hours left=0.0\x07")
    print(f" {iteration}: {loss}, {loss} avg loss, 0.010000 rate, 0.005 seconds, 8 images, 0.1 hours left", flush=True)


def simulate_training(data_path, cfg_path, weights_path, *flags):
    data, net = read_options(data_path), read_options(cfg_path)
    batch, max_batches, save_interval = int(net["batch"]), int(net["max_batches"]), int(data["saveweights"])
    if IS_HANK_AI:
        save_interval = int(flags[flags.index("--save-weights") + 1]) if "--save-weights" in flags else 1000
        if FAILURE == "cpu" and input('Type "yes" to begin training, or anything else to quit:  ') != "yes":
            exit_with_error("Cancel the attempt to train a neural network using a CPU.")
        if not os.path.exists(data.get("names", "unknown.names")):
            exit_with_error("expected a .names file but got a bad filename instead")
    gpus = len(flags[flags.index("-gpus") + 1].split(",")) if "-gpus" in flags else 1
    with open(weights_path, "rb") as file:
        weights = file.read()
    with open(data["train"]) as file:
        image_paths = file.read().split()
    if FAILURE.startswith("memory") and int(net["subdivisions"]) < int(FAILURE.removeprefix("memory")):
        if IS_HANK_AI:
            exit_with_error("CUDA memory allocation failed (1.2 GiB).\nIf possible, try to set subdivisions=... higher")
        print(" Try to set subdivisions=64 in your cfg-file. \n CUDA Error: out of memory")
        sys.exit(1)
    if FAILURE == "no_opencv" and net.get("mosaic") == "1":
        sys.exit("Error: mosaic=1 - compile Darknet with OpenCV for using mosaic=1")
    if FAILURE == "crash":
        exit_with_error("Error: l.outputs == params.inputs")
    if FAILURE == "cudnn9_memory" and int(net["subdivisions"]) < 2:
        exit_with_error("cuDNN Error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")
    gpu_index = flags[flags.index("-i") + 1] if "-i" in flags else "0"
    for index in flags[flags.index("-gpus") + 1].split(",") if "-gpus" in flags else [gpu_index]:
        print(f" {index} : compute_capability = 860, cudnn_half = 0, GPU: test double ", file=sys.stderr)
    print(f"Learning Rate: {float(net['learning_rate']) * (1 if IS_HANK_AI else gpus):g}, Momentum: 0.9, Decay: 0.0005")
    if FAILURE != "old" and not IS_HANK_AI:
        print(f"Weights are saved after: {save_interval} iterations. Last weights (*_last.weight) are stored every 100")
    base = f"{data['backup']}/{os.path.basename(cfg_path).split('.')[0]}"
    iteration = saved = struct.unpack("<Q", weights[12:20])[0] // batch
    while iteration < max_batches and FAILURE != "zero":
        iteration += gpus
        time.sleep(float(os.environ.get("DOUBLE_DELAY", 0)))
        for path in image_paths[:3]:
            if IS_HANK_AI and not os.path.exists(path):
                exit_with_error(f'image filename does not exist: "{path}"')
            if IS_HANK_AI and not os.path.exists(path[:-3] + "txt"):
                exit_with_error(f'failed to open annotation file "{path[:-3]}txt"')
            if not os.path.exists(path):
                print(f"Cannot load image {path}", file=sys.stderr)
            if not os.path.exists(path[:-3] + "txt"):
                print(f"Can't open label file. (This can be normal only if you use MSCOCO): {path[:-3]}txt ")
        if FAILURE == "segfault" and iteration > max_batches / 2:
            os.kill(os.getpid(), signal.SIGSEGV)
        loss = (
            "-nan"
            if float(net["learning_rate"]) > 100 or (FAILURE == "nan" and iteration > max_batches / 2)
            else 9 / iteration
        )
        print_progress(iteration, max_batches, loss)
        if iteration >= saved + save_interval or iteration % save_interval == 0:
            saved = iteration
            save_weights(f"{base}_{iteration}.weights", weights, iteration * batch)
    save_weights(f"{base}_final.weights", weights, iteration * batch)


if __name__ == "__main__":
    print_version() if sys.argv[1] == "version" else simulate_training(*sys.argv[3:])
