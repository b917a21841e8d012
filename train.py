"""Train, test or predict, set by Hydra: `python train.py data=image_folder data.root=photos`."""

from datamodules.app.train import main

if __name__ == "__main__":
    main()
