import { ADAPTERS } from './adapters.js';
import { prismaClientClass } from './prisma-client.js';
import { generatedProgramTests } from './generated-programs.suite.js';
import { poolTests } from './pool.suite.js';
import { prismaTests } from './prisma.suite.js';
import { promiseTests } from './promises.suite.js';
import { startUpTests } from './start-up.suite.js';
import { transactionTests } from './transactions.suite.js';
import { useLayer } from './use-layer.js';

beforeAll(() => void prismaClientClass(), 180_000);

describe.each(Object.keys(ADAPTERS))('on %s', (name) => {
  const t = useLayer(name);
  describe('the promise', () => promiseTests(t));
  describe('inner transactions', () => transactionTests(t));
  describe('generated programs', () => generatedProgramTests(t));
  if (name === 'pg') describe('the pool', () => poolTests(t));
  if (name === 'Prisma') describe('its own ways', () => prismaTests(t));
});

describe('start-up', startUpTests);
