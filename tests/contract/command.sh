# The `tms` command as release 0.1.0 had it. Run this with `sh -e`, in a folder that has run.jsonl.

tms run -- printenv LD_PRELOAD | grep libtms_preload.so
tms run true
python -m tms env | grep '^export LD_PRELOAD='

for command in 'tms run "$@" -- printenv' 'tms env "$@"'; do
  show() { eval "$command"; }
  show --capture-all | grep TMS_INIT_ENABLE=1
  show --backup none
  show --backup host | grep TMS_INIT_ENABLE_CPU_BACKUP=1
  show --backup disk | grep TMS_INIT_ENABLE_DISK_BACKUP=1
  show --backup mapped | grep TMS_INIT_ENABLE_MAPPED_BACKUP=1
done

tms doctor --help

tms report run.jsonl
tms report run.jsonl -o short.html
tms report run.jsonl --output long.html --partial
ls run.html short.html long.html
tms replay --partial run.jsonl
