from experiments.gpu.traffic import Module, traffic

TEXT = """
%inside (p: f32[100]) -> f32[100] {
  %p = f32[100]{0} parameter(0)
  ROOT %n = f32[100]{0} negate(%p)
}
%body (s: f32[100]) -> f32[100] {
  %s = f32[100]{0} parameter(0)
  ROOT %f = f32[100]{0} fusion(%s), kind=kLoop, calls=%inside
}
%short (a: f32[100]) -> f32[100] {
  %a = f32[100]{0} parameter(0)
  ROOT %c = (bf16[10,5]{1,0}, pred[7]{0}) custom-call(%a), custom_call_target="library"
}
%long (b: f32[100]) -> f32[100] {
  %b = f32[100]{0} parameter(0)
  ROOT %w = f32[100]{0} while(%b), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
ENTRY %main (x: f32[100]) -> f32[100] {
  %x = f32[100]{0} parameter(0)
  %y = f32[100]{0} bitcast(%x)
  ROOT %z = f32[100]{0} conditional(%x, %y), branch_computations={%short, %long}
}
"""


def test_traffic_counts_each_kernels_operands_and_results():
    short, long = (Module(TEXT).kernels(branch) for branch in (0, 1))
    assert ([k.kind for k in short], traffic(short)) == (["library"], 400 + 100 + 7)
    assert ([k.launches for k in long], traffic(long)) == ([3], 3 * 800)
