import { generatedProgramTests } from './suite/generated-programs.js';
import { idiomTests } from './suite/idioms.js';
import { lockTests } from './suite/locks.js';
import { statementTests } from './suite/statements.js';

describe('idioms', idiomTests);
describe('statements', statementTests);
describe('locks', lockTests);
describe('generated programs', generatedProgramTests);
