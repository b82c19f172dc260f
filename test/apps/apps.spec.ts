import { surroundingTests } from './suite/around-the-handler.js';
import { clientIdTests } from './suite/client-ids.js';
import { optionTests } from './suite/options.js';
import { outcomeTests } from './suite/outcomes.js';
import { startUpTests } from './suite/start-up.js';
import { swaggerTests } from './suite/swagger.js';

describe('start-up', startUpTests);
describe('options', optionTests);
describe('client ids', clientIdTests);
describe('around the handler', surroundingTests);
describe('outcomes', outcomeTests);
describe('Swagger', swaggerTests);
