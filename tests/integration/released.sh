#!/usr/bin/env bash
# Runs the tests of release 1.0 on this checkout: its binaries as they were built, and its sources
# on today's bindings and command. Left out are those that expect a refusal of what now works,
# an error's old words, or the old list of types, operators or functions. It needs git's history.
set -euo pipefail
source tools/environment.sh
release=c1196f9
root=$PWD built=$PWD/bazel-bin
old=${XDG_CACHE_HOME:-$HOME/.cache}/allfold/release-$release
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

bazel build --show_result=0 //cli:allfold //bindings/python:package //bindings/java:allfold
mkdir -p "$old"
git archive $release | tar -xC "$old"
cd "$old"
./dev bazel --max_idle_secs=5 build --show_result=0 //tests/multirank:suite //cli:libfaulty.so

echo "== C"
LD_PRELOAD=$built/capi/liballfold.so.1 bazel-bin/tests/multirank/suite 'cpu_*' '!*.Arguments_Refusals*'

pytest=(-B -m pytest -q -p no:cacheprovider)
echo "== The command"
CLI=$built/cli/allfold FAULTY_LIBRARY=$old/bazel-bin/cli/libfaulty.so \
  python "${pytest[@]}" cli/*_test.py -k 'not test_every_type_and_operator'

echo "== Python"
export PYTHONPATH=$built/bindings/python/site:$old/bindings/python/tests
python "${pytest[@]}" bindings/python/tests/{arrays,collectives,communicator,process}_test.py \
  -k 'not (test_refusals and (contiguous or bool or int16))' \
  --deselect=bindings/python/tests/arrays_test.py::test_refusals\[{'not (1, 6)','>f cannot'}

echo "== Go"
cp -r "$root/bindings/go" "$work"
rm "$work"/go/*_test.go
cp bindings/go/*_test.go "$work/go"
ln -s "$built/capi/liballfold.so.1" "$work/liballfold.so"
printf 'Name: allfold\nDescription: Built\nVersion: 0\nCflags: -I%s\nLibs: -L%s -lallfold\n' \
  "$root/capi" "$work" >"$work/allfold.pc"
PKG_CONFIG_PATH=$work LD_LIBRARY_PATH=$built/capi \
  go -C "$work/go" test -skip '^Test(GPU|EveryFunction|ConstantsAre)' .

echo "== Java"
path=$built/bindings/java/allfold.jar:/usr/share/java/junit4.jar:/usr/share/java/hamcrest.jar:$work/java
sed -i 's/Op.values()/java.util.Arrays.copyOf(&, 5)/' bindings/java/tests/allfold/CollectivesTest.java
javac -encoding UTF-8 -proc:none -cp "$path" -d "$work/java" bindings/java/tests/allfold/*.java
java -Xmx256m -cp "$path" org.junit.runner.JUnitCore allfold.{Collectives,Lifecycle,Safety}Test

for environment in tools/torch-environment.yml tests/integration/oldest-torch-environment.yml; do
  echo "== PyTorch, from $environment"
  python=$(conda_environment "$root/$environment")/bin/python
  GLOO_SOCKET_IFNAME=lo TORCHINDUCTOR_CACHE_DIR=$work/compiled "$python" -B -m torch.distributed.run \
    --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
    bindings/python/tests/torch_ranks.py cpu eager subgroup order compiled
done

echo "== The torch.distributed back end refuses that PyTorch"
"$python" -B - <<'END'
import allfold.torch, pytest, torch.distributed as dist
with pytest.raises(dist.DistBackendError, match="needs PyTorch 2.8 or later, not 2.4"):
    dist.init_process_group("allfold", store=dist.HashStore(), rank=0, world_size=1)
END
