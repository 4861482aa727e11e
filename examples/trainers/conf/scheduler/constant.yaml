scheduler_type: constant
