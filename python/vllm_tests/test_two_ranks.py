import rig
import torch.multiprocessing

EXPERT_PARALLEL = {"enable_expert_parallel": True}


def rank_main(rank, folder):
    with rig.process_group(rank, 2, folder):

        def check(case, split, parallel, **options):
            layer = rig.Rig(case, rig.configure(case, ranks=2, parallel=parallel), **options)
            layer.check(f"{case}-{split}-{rank}")
            return layer.experts

        widths = {}
        for case in rig.SERVED:
            widths[case] = check(case, "tensor", {}).quant_method.settings.width
            experts = check(case, "expert", EXPERT_PARALLEL)
            assert experts.local_num_experts * 2 == experts.global_num_experts
        # Equal halves of these two would cut a scale block.
        assert widths["modelopt_nvfp4_nemotron_h"] == [48, 32][rank]
        assert widths["mxfp4_gpt_oss"] == [64, 32][rank]

        dealt = EXPERT_PARALLEL | {"expert_placement_strategy": "round_robin"}
        experts = check("ct_int4_asym_deepseek_v3", "round_robin", dealt, num_expert_group=4)
        assert experts.expert_map[rank::2].tolist() == list(range(8))


def test_two_ranks_compute_the_fixtures_under_tensor_and_expert_parallelism(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
