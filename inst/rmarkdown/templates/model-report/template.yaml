name: Model report
description: The layers, costs, activation health and feature maps of a PyTorch model
create_dir: false
