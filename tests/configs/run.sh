#!/bin/bash
touch executed
MODEL=openai/whisper-large-v2
deepspeed --num_gpus 1 run_speech_recognition_seq2seq_streaming.py \
	--deepspeed="ds_config.json" --model_name_or_path="${MODEL}" \
	--dataset_name="mozilla-foundation/common_voice_11_0" --dataset_config_name=cs --language czech \
	--train_split_name="train+validation" --eval_split_name="test" --text_column_name="sentence" --streaming=False \
	--max_duration_in_seconds="30" --freeze_feature_encoder="False" --model_index_name="Whisper Large Czech" \
	--max_steps="5000" --per_device_train_batch_size="32" --gradient_accumulation_steps="2" \
	--learning_rate="1e-5" --warmup_steps="500" --gradient_checkpointing --fp16 \
	--evaluation_strategy="steps" --eval_steps="1000" --per_device_eval_batch_size="8" --generation_max_length="225" \
	--predict_with_generate --do_normalize_eval --metric_for_best_model="wer" --greater_is_better="False" \
	--save_strategy="steps" --save_steps="1000" --load_best_model_at_end --output_dir="./" --overwrite_output_dir \
	--logging_steps="25" --report_to="tensorboard" --length_column_name="input_length" --do_train --do_eval \
	--use_auth_token=hf_not_a_real_token --push_to_hub 2>&1 | tee log.txt
