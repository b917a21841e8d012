# The options of every module, at their defaults; docs/options.md explains them.
_convert_: all

# Order
batch_size: 32
eval_batch_size: null
shuffle: true
drop_last: false
seed: null

# Workers
num_workers: auto
prefetch_factor: 2
pin_memory: auto
timeout: 0
rank: null
world_size: null

# Transforms
image_size: null
train_transform: null
eval_transform: null
target_transform: null
sample_transform: null
train_sample_transform: null
eval_sample_transform: null
kinds: null
fuse: true
channels_last: false
normalize_on_device: false
loader: null
pixel_range: null
exif_orientation: null
mask_values: null
ignore_index: 255
prompt_dropout: 0.0
tokenizer: null
captions: all
text_transform: null
default_text: null
extra_fields: []

# Vision-language
processor: null
processor_options: null
max_length: null
group_by_length: false
pack: false

# Labels
classes: null
label_type: null
target_format: torchvision
targets: []
keypoint_names: null

# Splits
val_split: null
test_split: null
split_seed: 0
stratify: true
group_by: null
folds: null
fold: null
split_file: null

# Sampling
sampler: null
sample_weights: null
repeats: null
subset: null
buckets: null

# Batches
collate_fn: null
train_collate_fn: null
eval_collate_fn: null
as_tuple: auto
rename: null

# Faults and the cache
on_error: raise
on_data_change: raise
allow_trained_samples: false
cache: auto
cache_dir: null
