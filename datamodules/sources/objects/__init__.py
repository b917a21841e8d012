"""Boxes, masks and keypoints: COCO, YOLO, VOC, and the records of any other source."""
