#!/bin/sh
# Each variable arrives in the environment, and what this prints becomes the task's message.
set -eu
echo "extracted ${FOREBAY_VAR_days:?} days of ${FOREBAY_VAR_table:?} for ${FOREBAY_VAR_region:?}"
