import { STEPS } from './jobs.js';

// `protection` names a file in app/protections, `keysIn` the place that holds its keys, and
// `install` an entry of installs.ts.

export const UNPROTECTED = { name: 'unprotected', protection: 'unprotected' };
export const POSTGRES = {
  name: 'this library, Postgres',
  protection: 'postgres',
  keysIn: 'postgres',
};
export const REDIS = { name: 'this library, Redis', protection: 'redis', keysIn: 'redis' };
export const SEALED = { ...POSTGRES, name: 'this library, Postgres, sealed', protection: 'sealed' };
export const SEPARATE_COMMITS = {
  name: 'separate commits, Postgres',
  protection: 'separate-commits',
  keysIn: 'postgres',
};
export const DBOS = {
  name: 'DBOS',
  protection: 'dbos',
  keysIn: 'dbos',
  install: 'dbos',
  warmUpJob: STEPS,
};

// The peer's range ends at Nest 10, so whatever it is compared with runs on that install too.
const onNest10 = (contender) => ({
  ...contender,
  name: `${contender.name} (Nest 10)`,
  install: 'nest10',
});

export const PEER = onNest10({
  name: '@node-idempotency/nestjs, Redis',
  protection: 'node-idempotency',
  keysIn: 'redis',
});

export const ON_NEST_12 = [UNPROTECTED, POSTGRES, REDIS, SEPARATE_COMMITS];
export const ON_NEST_10 = [...[POSTGRES, REDIS].map(onNest10), PEER];
