apiVersion: v2
name: splatlabel
description: The Argo WorkflowTemplate that labels LiDAR scans, with its account, limits and weight cache
type: application
version: 0.1.0
appVersion: 0.1.0
