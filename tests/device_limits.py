"""The rule tests that a device cannot run, and why. `*` in a name stands for anything."""

import re

NO_DEVICE = {
    "torch's own kernel asserts here, which ends a CUDA context": """
        bad_calls_raise[no*weight] leaving_an_example_raises* an_id_out_of_range_raises*
        bad_indices_raise[past*] bad_indices_raise[before*] bad_indices_raise[own*]
        bad_indices_raise[fixed*] bad_indices_raise[shared] bad_indices_raise[write]
        an_offset_beyond_its_own_example_raises a_label_beyond_its_own_classes_raises*
        max_unpool_stays_in_its_example a_level_beyond_one_raises
        an_index_that_fits_one_tensor_and_not_the_next
    """,
    "torch promises no order here, and only on the CPU is its choice repeated": """
        unsorted_topk* topk[*-ties] topk[*-awkward] topk[*-integers] topk[*-two*] topk[*-outlier]
        topk[*-half] kthvalue[ties] kthvalue[awkward] kthvalue[integers] kthvalue[two*]
        kthvalue[outlier] kthvalue[half] mode[ties] mode[awkward] mode[integers] mode[two*]
        mode[outlier] mode[half] median[nanmedian-*] the_mean_beside_a_variance_treats_infinity*
        ties_in_a_long_vector_of_integers*
    """,
    "a GPU's variance overflows in float32": "statistics.py::test_magnitudes_and_nans*",
    "they measure the CPU's memory, against its budget": """
        a_long_key_mask_is_not_made_square a_pass_narrows_before_a_wide_result*
    """,
    "only the CPU has these drivers of lstsq": """
        lstsq[*-None] lstsq[*-gelsd] lstsq_with_fewer_rows_than_unknowns
        the_rank_threshold_follows_each_examples_own_size
    """,
    "torch's fused kernels draw for a whole pass there": """
        passes_and_the_grad_mode_change_no_draw[lstm]
        passes_and_the_grad_mode_change_no_draw[*attention*]
        passes_and_the_grad_mode_change_no_draw[encoder] *_attention_drops_what*
    """,
    "TorchScript draws on the CPU": "meddling_with_a_generator*TorchScript]",
    "a GPU has no integer matrix product": "matmul.py::test_dtypes[dtype0]",
    "it turns on the CPU's autocast": "the_context_is_not_decided_beforehand",
    "compiling is tested on the CPU": "*compile*",
}
NOT_SIMULATED = {
    "the rule rounds or breaks ties as CUDA's kernel does, and the loop runs the CPU's": """
        half_precision_rounds_a_scalar_where_torch_does* outputs_that_torch_treats_apart
        points_on_pixel_centres_get_torchs_gradient* unique[floats_with_nans*]
        the_largest_difference_in_pdist_can_be_nan
    """,
    "the simulated device lacks the op": """
        windows_and_frequencies sparse_gradient_of_a_shared_table
    """,
}


def patterns(*tables):
    names = [name for table in tables for names in table.values() for name in names.split()]
    whole = [f"*{name}" if "::" in name else f"*::test_{name}" for name in names]
    return [re.escape(name).replace(r"\*", ".*") for name in whole]


LEFT_OUT = {"cuda": patterns(NO_DEVICE), "sim": patterns(NO_DEVICE, NOT_SIMULATED), "cpu": []}


def suits(device, test_id):
    return not any(re.fullmatch(name, test_id) for name in LEFT_OUT[device.partition("-")[0]])
