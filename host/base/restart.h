// The last resort: replacing the process with a fresh run of the same command.
#pragma once

// Notes the executable and command line. Until this is called, restart_now exits with status 70.
void restart_prepare(void);
// Safe in a signal handler. Nothing is committed or confirmed on the way out.
_Noreturn void restart_now(void);
