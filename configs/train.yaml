defaults:
  - _self_
  - data: demo
  - transform: null
  - collate: null
  - model: auto
  - trainer: default
  - callbacks: default
  - logger: csv
  - experiment: null
  - debug: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task: fit # or validate, test or predict, which need ckpt_path
ckpt_path: null # with task=fit, resumes
seed: 0
optimized_metric: null # what a sweeper is told; null is val/loss
output_dir: ${hydra:runtime.output_dir}
predictions: ${output_dir}/predictions.csv

hydra:
  job:
    chdir: false # relative paths start from where you ran the command
  output_subdir: null # config.yaml is written without credentials instead
  run:
    dir: ${run_folder:outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}}
  help:
    app_name: datamodules train
    header: "Fit, test or predict. For example: data=image_folder data.root=photos trainer.max_epochs=5\n"
