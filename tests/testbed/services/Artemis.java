import org.apache.activemq.artemis.core.config.impl.SecurityConfiguration;
import org.apache.activemq.artemis.core.server.embedded.EmbeddedActiveMQ;
import org.apache.activemq.artemis.spi.core.security.ActiveMQJAASSecurityManager;
import org.apache.activemq.artemis.spi.core.security.jaas.InVMLoginModule;

/** Runs a broker with one user. Arguments: the URL of broker.xml, the user and the password. */
public class Artemis {
    public static void main(String[] args) throws Exception {
        var users = new SecurityConfiguration();
        users.addUser(args[1], args[2]);
        users.addRole(args[1], "all");
        var security = new ActiveMQJAASSecurityManager(InVMLoginModule.class.getName(), users);
        var broker = new EmbeddedActiveMQ().setConfigResourcePath(args[0]);
        broker.setSecurityManager(security).start();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            try {
                broker.stop();
            } catch (Exception error) {
                error.printStackTrace();
            }
        }));
        Thread.currentThread().join();
    }
}
