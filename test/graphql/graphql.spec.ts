import 'reflect-metadata';
import { inLongForm } from '../support/long-form.js';
import { useServer } from './server.js';
import { describeApps } from './suite/apps.js';
import { describeFormat } from './suite/format.js';
import { describeKeys } from './suite/keys.js';
import { describeResults } from './suite/results.js';
import { describeSteps } from './suite/steps.js';

describe.each([
  { driver: 'Apollo', style: 'code first' },
  ...inLongForm(
    { driver: 'Apollo', style: 'schema first' },
    { driver: 'Mercurius', style: 'code first' },
  ),
  { driver: 'Mercurius', style: 'schema first', graphql: { jit: 1 } },
])('$driver, $style', (config) => {
  const t = useServer(config);
  describe('keys', () => describeKeys(t));
  describe('results', () => describeResults(t));
  describe('steps', () => describeSteps(t));
});

describe('in an app', describeApps);
describe('the stored form', describeFormat);
