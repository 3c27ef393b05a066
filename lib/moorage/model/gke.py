"""What GKE does to nodes without being asked, and so what Moorage must know without being told."""

from moorage.model.fleet import Toleration

QUEUED_PROVISIONING = "queued-provisioning.gke.io"
# Of the taint on the nodes that this class makes.
QUEUED_TOLERATION = Toleration("cloud.google.com/gke-queued", "Equal", "true", "NoSchedule")
# The node label that names the request for which a node was made, and the detail of the answer that has its value.
REQUEST_LABEL, REQUEST_DETAIL = "autoscaling.gke.io/provisioning-request", "ResizeRequestName"
# A node label with the time of its host's maintenance, in seconds since 1970.
MAINTENANCE_LABEL = "cloud.google.com/scheduled-maintenance-time"
