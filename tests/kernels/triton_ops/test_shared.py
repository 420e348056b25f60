"""The tests of the C kernels that hold as they are for the Triton kernels."""

# ruff: noqa: F401

from tests.kernels.test_attention import (
    test_a_row_sees_as_far_as_its_horizon,
    test_an_overflow_spoils_only_the_tokens_that_see_it,
    test_rope_append_norms_each_head_as_the_reference_does,
    test_rope_append_stores_the_same_bytes_as_the_reference,
    test_rope_append_takes_each_option_as_the_reference_does,
    test_values_that_are_narrower_than_keys_are_padded_with_zeros,
)
from tests.kernels.test_dense_ops import (
    test_add_norm_matches_the_reference,
    test_embeddings_come_out_of_a_packed_weight_exactly,
    test_gated_units_match_their_formulas_out_to_extremes_and_keep_nan,
    test_gates_caps_and_squares_match_the_reference_out_to_extremes,
    test_ids_outside_a_slice_of_the_vocabulary_embed_as_zeros,
    test_layer_norm_and_gelu_match_the_reference,
    test_relu_squared_and_add_are_exact_and_keep_nan,
    test_take_rows,
)
from tests.kernels.test_experts import (
    test_a_table_fixes_each_tokens_experts_and_the_logits_weigh_them,
    test_an_experts_bias_is_added_only_where_it_is_held,
    test_combine_adds_in_the_order_of_the_reference,
    test_only_the_best_groups_compete_and_the_bias_changes_no_weight,
    test_routing_matches_the_reference_alone_and_in_a_batch,
    test_saturated_scores_are_ranked_by_their_logits,
    test_ties_broken_rows_and_padding,
)
from tests.kernels.test_latent_attention import (
    test_the_absorbed_form_equals_attention_over_expanded_keys_and_values,
)
from tests.kernels.test_padding import (
    test_padding_changes_no_bit_of_a_recurrent_mixer,
    test_padding_changes_no_bit_of_attention,
    test_padding_reaches_no_expert,
)
from tests.kernels.test_pages import (
    test_a_copy_writes_the_same_bytes_as_the_reference,
    test_every_tie_is_quantised_to_the_even_neighbour,
    test_zero_tiny_huge_and_broken_rows,
)
from tests.kernels.test_recurrent import (
    test_a_norm_split_across_ranks_gives_the_same_bits,
    test_outputs_and_slots_match_the_reference,
    test_the_state_is_stored_in_the_documented_order,
)
from tests.kernels.test_sampling import (
    test_broken_logits_mark_their_row_alone,
    test_greedy_takes_the_first_of_equal_logits,
    test_log_sum_exp_matches_the_reference,
)
from tests.kernels.test_sparse import (
    test_a_run_is_pooled_by_the_softmax_of_its_gates,
    test_attending_to_every_entry_is_dense_attention,
    test_entries_are_stored_as_the_reference_stores_them,
    test_heads_turn_as_in_the_reference_and_turn_back,
    test_only_the_window_and_the_chosen_entries_are_read,
    test_scaled_keys_are_ranked_by_their_values_and_nan_ranks_last,
    test_the_best_entries_win_and_ties_go_to_the_earlier,
)
from tests.kernels.test_streams import test_streams_are_read_and_written_as_in_the_reference
