// `protection` names a file in app/protections, and `keysIn` the server that holds its keys.

export const UNPROTECTED = { name: 'unprotected', protection: 'unprotected' };
export const POSTGRES = {
  name: 'this library, Postgres',
  protection: 'postgres',
  keysIn: 'postgres',
};
export const REDIS = { name: 'this library, Redis', protection: 'redis', keysIn: 'redis' };
export const SEPARATE_COMMITS = {
  name: 'separate commits, Postgres',
  protection: 'separate-commits',
  keysIn: 'postgres',
};

// The peer's range ends at Nest 10, so whatever it is compared with runs on that install too.
const onNest10 = (contender) => ({
  ...contender,
  name: `${contender.name} (Nest 10)`,
  nest10: true,
});

export const UNPROTECTED_10 = onNest10(UNPROTECTED);
export const REDIS_10 = onNest10(REDIS);
export const PEER = onNest10({
  name: '@node-idempotency/nestjs, Redis',
  protection: 'node-idempotency',
  keysIn: 'redis',
});

export const ON_NEST_12 = [UNPROTECTED, POSTGRES, SEPARATE_COMMITS, REDIS];
export const ON_NEST_10 = [UNPROTECTED_10, REDIS_10, PEER];
