# The system profile may have reset the PATH that the build has set.
PATH=${AIRLOCK_PATH:-$PATH}
