# shellcheck shell=bash
# Sourced before tests: no cloud client may find real credentials, or ask a metadata service for some.
unset AWS_PROFILE AWS_SESSION_TOKEN AWS_WEB_IDENTITY_TOKEN_FILE AWS_ROLE_ARN \
    AWS_CONTAINER_CREDENTIALS_FULL_URI AWS_CONTAINER_CREDENTIALS_RELATIVE_URI PUBSUB_EMULATOR_HOST
export AWS_EC2_METADATA_DISABLED=true AWS_ACCESS_KEY_ID=testing AWS_SECRET_ACCESS_KEY=testing \
    AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null \
    GOOGLE_APPLICATION_CREDENTIALS=/nonexistent/google-credentials.json NO_GCE_CHECK=true
