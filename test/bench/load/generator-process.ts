import { fork } from 'node:child_process';

/** The load generator, in a process of its own. It runs one job at a time. */
export function startGenerator() {
  const child = fork(new URL('generator.js', import.meta.url), { serialization: 'advanced' });
  let waiting;
  child.on('message', ({ result, error }) =>
    error ? waiting.reject(error) : waiting.resolve(result),
  );
  child.on('exit', () => waiting?.reject(new Error('The load generator stopped')));
  return {
    pid: child.pid,
    run: (job) =>
      new Promise((resolve, reject) => {
        waiting = { resolve, reject };
        child.send(job);
      }),
    stop: () => child.kill(),
  };
}
